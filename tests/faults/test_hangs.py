import re

import pytest

from airflow_torch.errors import HangError
from tests.support.training import Task, plant, regression_dataset, resumable_task, survivors

FREEZE_IN_MID_SAVE = """
from airflow_torch.rank.status import rank_status
with rank_status.slow_io():
    time.sleep(0.6)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("rank", "code", "words"),
    [
        (1, FREEZE_IN_MID_SAVE, "stopped by a signal"),
        (0, "while True: print('still here'); time.sleep(0.5)", "the others wait"),
    ],
    ids=["frozen", "busy"],
)
def test_the_stuck_rank_is_named_with_every_stack(tmp_path, rank, code, words):
    task = resumable_task(tmp_path, regression_dataset(tmp_path), hang_timeout=5, grace_period=1)
    plant(tmp_path, rank, 3, code)

    with pytest.raises(HangError, match=f"^Rank {rank} is stuck.*{words}") as raised:
        task.run()

    stacks = dict(re.findall(r"Rank (\d) on .*:\n((?:  .*\n?)+)", str(raised.value)))
    assert "in misbehave" in stacks[str(rank)]
    assert "in backward" in stacks[str(1 - rank)]
    assert not survivors(tmp_path)


def test_an_unchanged_script_hangs_when_it_falls_silent(tmp_path):
    source = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(6):
            print("working")
            time.sleep(1)
        if dist.get_rank() == 1:
            time.sleep(600)
        dist.barrier()
    """
    task = Task(tmp_path, source, nproc_per_node=2, hang_timeout=4)

    with pytest.raises(HangError, match=r"^Rank 1 is stuck"):
        task.run()

    assert task.lines.count("[rank 1] working") == 6


@pytest.mark.slow
def test_long_validation_and_a_slow_save_are_no_hang(tmp_path):
    source = """
        import atexit, gc, time, torch
        from airflow_torch import training

        atexit.register(gc.freeze)  # on a busy machine, Python's exit can outlast this short hang_timeout

        class SlowToSave:
            def state_dict(self): return {"slow": self}
            def load_state_dict(self, state): pass
            def __deepcopy__(self, memo): return self
            def __reduce__(self): time.sleep(7); return int, ()

        with training.start() as run:
            valid = run.loader("valid", batch_size=1)
            run.resume(slow=SlowToSave())
            run.log(mean=run.evaluate(valid, lambda batch: time.sleep(0.35) or 1.0))
            run.checkpoint()
    """
    task = Task(tmp_path, source, dataset=regression_dataset(tmp_path), nproc_per_node=2, hang_timeout=4)

    assert task.run()["metrics"] == {"mean": 1.0}
