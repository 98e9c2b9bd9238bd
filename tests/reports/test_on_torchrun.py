import math
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from airflow_torch.errors import UserCodeError
from airflow_torch.launch.job_log import JobLog
from airflow_torch.node.events import read_head
from tests.support.nvml import GIB, Card, pretend_gpus
from tests.support.training import StateStore, Task

SCRIPT = """
    import json, os, time
    from airflow_torch import training

    # The pretend driver has no CUDA behind it.
    settings = json.loads(os.environ["AIRFLOW_TORCH_SETTINGS"])
    os.environ["AIRFLOW_TORCH_SETTINGS"] = json.dumps({**settings, "use_gpus": False})
    with training.start() as run:
        for loss in (0.5, float("nan"), 0.25):
            run.step()
            run.log(loss=loss)
        time.sleep(1)
"""


class BrokenStore:
    """Stands for an Airflow whose API is down."""

    def __init__(self):
        self.offered = []

    def get(self, key):
        raise ConnectionError("refused")

    def set(self, key, value, retention):
        self.offered.append(value)
        raise ConnectionError("refused")


def test_a_script_without_the_library_reports_when_it_last_saved_and_not_its_logs(tmp_path):
    source = """
        import os, pathlib, time
        folder = pathlib.Path(os.environ["AIRFLOW_TORCH_CHECKPOINTS"])
        time.sleep(0.1)
        (folder / "last.pt").touch()
        (folder / "train.log").touch()
        os.utime(folder / "train.log", (2e9, 2e9))
    """
    task = Task(tmp_path, source)
    task.context["task_state_store"] = store = StateStore()

    saved = Path(task.retry()["uri"], "checkpoints/last.pt").stat().st_mtime

    assert store["airflow_torch"]["saved"] == {"step": None, "time": round(saved)}


def test_a_watcher_that_was_away_learns_how_far_the_ranks_came_before_a_restart(tmp_path, monkeypatch):
    source = """
        import os
        from airflow_torch import training

        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            with training.start() as run:
                for _ in range(3):
                    run.step()
        raise ValueError
    """
    task, read = Task(tmp_path, source, max_restarts=1), JobLog.read
    task.context["task_state_store"] = store = StateStore()

    def read_at_the_end(log):
        if (read_head(log.reader._folder, 0) or {}).get("outcome"):
            read(log)

    monkeypatch.setattr(JobLog, "read", read_at_the_end)

    with pytest.raises(UserCodeError):
        task.retry()

    report = store["airflow_torch"]
    assert (report["progress"].get("step"), len(report["jobs"]["restarts"])) == (3, 1)


def test_a_run_reports_its_gpu_and_writes_for_tensorboard_though_airflow_takes_no_report(
    tmp_path, monkeypatch
):
    for name, value in pretend_gpus(tmp_path / "driver", [Card(used=3 * GIB)]).items():
        monkeypatch.setenv(name, value)
    task = Task(tmp_path, SCRIPT, gpus_per_node=1, tensorboard=True, args=["--lr", 0.1, "--pwd", "hunter22"])
    task.context["task_state_store"], task.context["ti"].try_number = (store := BrokenStore()), 2

    result = task.run()

    [report] = store.offered
    assert (report["state"], report["curves"][0]["mean"]) == ("success", [0.5, None, 0.25])
    [rank] = report["ranks"]
    assert rank["gpu"] == {
        "name": "GPU 0: Pretend A100",
        "used": 3 * GIB,
        "total": 40 * GIB,
        "utilization": 87,
    }
    assert rank["memory"] > 50e6
    summary = report["summary"]
    named = {"torchrun.launcher": "local", "torchrun.strategy": "ddp", "lr": "0.1", "pwd": "***"}
    assert summary["settings"].items() >= named.items()
    assert summary["metrics"] == [{"name": "loss", "last": 0.25, "low": 0.25, "high": 0.5}]
    assert summary["gpu_seconds"] == summary["seconds"] > 1
    scalars = EventAccumulator(str(Path(result["uri"], "tensorboard"))).Reload().Scalars("loss")
    assert [(s.step, s.value) for s in scalars if not math.isnan(s.value)] == [(1, 0.5), (3, 0.25)]
    assert len(scalars) == 3
