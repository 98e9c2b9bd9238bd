"""Real Lightning and Trainer runs on two ranks: 101 rows, 7 steps an epoch, 3 epochs."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from airflow_torch.errors import AirflowTorchError
from tests.support.training import StateStore, Task, history, regression_dataset

pytestmark = pytest.mark.slow

SCENARIOS = ["damaged", "stopped", "ordinary", "accumulating", "killed"]


class TwoTries:
    """Two tries of a script that is built on scenarios.py."""

    def __init__(self, folder, script):
        self.control = folder / "control"
        self.control.mkdir()
        task = Task(
            folder,
            script=str(Path(__file__).with_name(script)),
            dataset=regression_dataset(folder, 101),
            nproc_per_node=2,
            env={"CONTROL": str(self.control)},
        )
        task.context["task_state_store"] = store = StateStore()
        task.context["ti"].try_number = 1
        with pytest.raises(AirflowTorchError, match=r"(?s)Rank 1.*SIGKILL"):
            task.run()
        self.first_log = task.log
        [self.checkpoints] = folder.glob("workspace/runs/*/*/*/*/checkpoints")
        # Of the first scenario's last two checkpoints, the newer gets a file that is cut short.
        newest = self.checkpoints / "fit-1/checkpoint-15"
        max(newest.iterdir(), key=lambda file: file.stat().st_size).write_bytes(b"half")
        # All of the sixth's lose the generators of rank 1.
        for file in self.checkpoints.glob("fit-6/*/*[-_]1.pt*"):
            file.unlink()
        self.left = set(self.checkpoints.glob("fit-6/*/*"))
        task.context["ti"].try_number = 2
        self.result, self.log = task.run(), task.log
        [self.report] = store.values()

    def rows(self, scenario, role, rank):
        lines = (self.control / f"{scenario}-{role}-{rank}.rows").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def resumed_from(self, scenario):
        return self.rows(scenario, "resumed", 0)[0][0]

    def surviving_rows(self, scenario, rank):
        before = [row for row in self.rows(scenario, "broken", rank) if row[0] < self.resumed_from(scenario)]
        return before + self.rows(scenario, "resumed", rank)

    def end(self, scenario, role="resumed", rank=0):
        return torch.load(self.control / f"{scenario}-{role}-{rank}")

    def assert_as_unbroken(self, scenario):
        assert self.resumed_from(scenario) > 0
        for rank in (0, 1):
            assert self.surviving_rows(scenario, rank) == self.rows(scenario, "unbroken", rank)
            weights, expected = (
                self.end(scenario, rank=rank)["weights"],
                self.end(scenario, "unbroken")["weights"],
            )
            torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return TwoTries(tmp_path_factory.mktemp("lightning"), "with_lightning.py")


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return TwoTries(tmp_path_factory.mktemp("trainer"), "with_trainer.py")


@pytest.fixture(params=["lightning", "trainer"], scope="module")
def tries(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_retry_has_the_rows_and_the_weights_of_an_unbroken_run(tries, scenario):
    tries.assert_as_unbroken(scenario)


@pytest.mark.parametrize("scenario", ["killed", "stopped", "ordinary"])
def test_every_row_comes_once_an_epoch_in_a_new_order(tries, scenario):
    first, second = (tries.surviving_rows(scenario, rank) for rank in (0, 1))
    assert [row[:2] for row in first] == [row[:2] for row in second]
    epochs = [[i for _, at, ids in first + second if at == epoch for i in ids] for epoch in range(3)]
    rows = len(epochs[0]) if scenario == "ordinary" else 101
    assert rows >= 96
    assert [sorted(ids) for ids in epochs] == [list(range(rows))] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_a_half_written_checkpoint_gives_way_to_the_one_before(tries):
    assert re.search("step 15 is damaged or unfinished.*Trying the one before", tries.log)
    assert tries.resumed_from("damaged") == 12


def test_if_none_loads_both_ranks_fail_and_delete_nothing(tries):
    assert (
        len(re.findall(r"lost failed: .*none of them loads. Step 6: \S+ is missing. Step 3", tries.log)) == 2
    )
    assert set(tries.checkpoints.glob("fit-6/*/*")) == tries.left


def test_sigterm_to_one_rank_saves_on_both(tries):
    assert f"saved a last checkpoint at step {tries.resumed_from('stopped')}." in tries.first_log
    assert tries.first_log.count("stopped exited with 143") == 2


def test_old_checkpoints_are_pruned(tries):
    kept = sorted(file.parent.name for file in tries.checkpoints.glob("fit-7/*/receipt.json"))
    assert kept == ["checkpoint-15", "checkpoint-18"]
    assert not (tries.checkpoints / "fit-7/checkpoint-9").exists()


def test_the_result_has_the_model_and_the_metrics(tries):
    result = tries.result
    assert (result["steps"], result["resumed_from"], result["world_size"]) == (21, 9, 2)
    torch.testing.assert_close(
        load_file(result["model_uri"]), dict(tries.end("killed", "unbroken")["weights"])
    )
    assert {"test", "test_loss"} & result["metrics"].keys()  # from after the training
    assert result["stats"]["rows_per_second"] > 0
    logged = history({"uri": f"{result['uri']}/fit-7"})
    assert [row["step"] for row in logged if "loss" in row["metrics"]] == list(range(1, 22))
    validated = [row["step"] for row in logged if {"valid", "eval_loss"} & row["metrics"].keys()]
    assert validated[-2:] == [14, 21]


def test_the_tab_follows(tries):
    progress = tries.end("killed")["live_stats"]["progress"]
    assert (progress["step"], progress["epoch"], progress["epochs"], progress["fraction"]) == (21, 3, 3, 1)
    assert tries.end("accumulating")["live_stats"]["progress"]["fraction"] == 1
    assert tries.end("killed", rank=1)["live_stats"]["phases"]["checkpoint"] > 0
    assert tries.report["checkpoints"][-3:] == [12, 15, 18]
    assert tries.report["starts"][-1] == {"try": 2, "restart": False, "step": 9, "fit": 7}
    assert '"loss"' in json.dumps(tries.report)


def test_lightning_resumes_epochs_of_one_step(lightning):
    lightning.assert_as_unbroken("one step")


def test_lightning_loses_no_epoch_after_its_own_checkpoint_of_a_last_batch(lightning):
    assert lightning.rows("by hand", "resumed", 0) == lightning.rows("by hand", "unbroken", 0)[7:]


def test_the_trainer_keeps_its_best_across_a_retry(trainer):
    """The worst error counts as best here, so that it is the oldest checkpoint."""
    trainer.assert_as_unbroken("best")
    assert (trainer.checkpoints / "fit-5/checkpoint-7").exists()
    assert trainer.end("best")["output_dir"] == str(trainer.control / "output")


@pytest.mark.parametrize("scenario", ["killed", "stopped"])
def test_the_trainer_evaluates_every_row_once(trainer, scenario):
    found = trainer.end(scenario)["evaluation"]
    assert found["test_rows"] == 37
    assert found["test_loss"] == pytest.approx(found["test_error"], rel=1e-5)


def test_what_would_lose_rows_is_refused(trainer):
    for name in ("no callback", "prepare"):
        assert trainer.first_log.count(f"{name}: This Loader is already divided among 2 ranks") == 2
    assert "added late: AirflowCallback must be there when the Trainer is made" in trainer.first_log
