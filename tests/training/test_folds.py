"""A script that calls `training.start` once for each fold, on two ranks."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from airflow_torch.errors import SignalError
from tests.cleanup.workspaces import EVERYTHING, Workspace
from tests.support.training import StateStore, Task, history, regression_dataset

# The third fold repeats the first. In the first try, it is killed at step 7 of 10.
SCRIPT = """
    import os, pathlib, time, torch
    from safetensors.torch import save_file
    from airflow_torch import training

    here = pathlib.Path("<folder>")
    for fold, seed in enumerate([0, 1, 0], 1):
        time.sleep(0.5 * (os.environ["RANK"] == "0"))  # so that rank 1 would find the last group's addresses
        with training.start(seed=seed, collect_stats=True) as run:
            rows, model = run.loader(global_batch_size=20), run.wrap(torch.nn.Linear(3, 1).double())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
            run.resume(model=model, optimizer=optimizer, rows=rows)
            for batch in rows:
                run.backward((model(batch["x"]).squeeze(1) - batch["y"]).square().mean())
                run.step(optimizer)
                run.log(fold=fold)
                run.checkpoint(every=4)
                if (fold, run.global_step) == (3, 7) and (here / "kill").exists():
                    run._checkpoints.manager.wait()
                    torch.distributed.barrier()
                    os.kill(os.getpid(), 9)
            if run.rank == 0:
                save_file(model.module.state_dict(), here / f"{fold}.safetensors")
"""


@pytest.mark.slow
def test_each_fold_trains_and_resumes_by_itself(tmp_path):
    dataset = regression_dataset(tmp_path / "data")
    task = Task(tmp_path, SCRIPT, dataset=dataset, nproc_per_node=2, hang_timeout=120)
    task.context["task_state_store"], task.context["ti"].try_number = (store := StateStore()), 1
    (tmp_path / "kill").touch()
    with pytest.raises(SignalError, match="SIGKILL"):
        task.run()
    (tmp_path / "kill").unlink()
    task.context["ti"].try_number = 2

    result = task.run(max_restarts=1)

    assert (result["steps"], result["resumed_from"], result["metrics"]) == (10, 4, {"fold": 3})
    first, second, third = (load_file(tmp_path / f"{fold}.safetensors")["weight"] for fold in (1, 2, 3))
    assert first.tolist() == third.tolist() != second.tolist()
    for fold, folder in enumerate(["", "fit-2", "fit-3"], 1):
        rows = history({"uri": Path(result["uri"], folder)})
        assert [(row["step"], row["metrics"]["fold"]) for row in rows] == [(s, fold) for s in range(1, 11)]
    [report] = store.values()
    assert (report["fit"], report["axes"], report["checkpoints"]) == (3, [list(range(1, 11))], [4, 8])
    assert report["curves"][0]["mean"] == [3] * 10

    workspace = Workspace(tmp_path / "workspace", tmp_path)
    workspace.clean(**EVERYTHING)
    assert not workspace.files()
