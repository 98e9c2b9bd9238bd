"""Every way that a training task is stopped, under a real scheduler and executor."""

import re
import shutil
import time
from pathlib import Path

import psutil
import pytest

from airflow_torch.node.processes import is_alive, wait_until
from tests.support.scheduler import running_airflow
from tests.support.servers import eventually
from tests.support.training import (
    SCRIPTS,
    assert_same_training,
    regression_dataset,
    resumable_task,
    survivors,
)

pytestmark = pytest.mark.slow

GRACE = 4
# For Airflow's next heartbeat to bring the news, and for a busy machine.
SLACK = 10
FAULTS = ["mark failed", "clear", "timeout", "task", "supervisor", "torchrun", "rank", "agent"]
DAG_FILE = f"""
from datetime import timedelta
from pathlib import Path
from airflow.sdk import DAG
from airflow_torch import TorchrunOperator

timeout = Path(__file__).with_name("timeout")
params = {{"script": "", "dataset": "", "ranks": 1, "args": [], "env": {{}}}}
with DAG("faults", params=params, render_template_as_native_obj=True):
    TorchrunOperator(
        task_id="train",
        script="{{{{ params.script }}}}",
        args="{{{{ params.args }}}}",
        env="{{{{ params.env }}}}",
        dataset="{{{{ params.dataset }}}}",
        nproc_per_node="{{{{ params.ranks }}}}",
        grace_period={GRACE},
        execution_timeout=timedelta(seconds=int(timeout.read_text())) if timeout.exists() else None,
        retries=20,
        retry_delay=timedelta(seconds=1),
    )
"""
DEPLOYS_AND_FAILS = """
import pathlib, sys
with open("log.txt", "a") as log:
    log.write("old ")
if pathlib.Path("log.txt").read_text() == "old ":
    pathlib.Path(sys.argv[1]).write_text("open('log.txt', 'a').write('new ')")
    sys.exit(1)
"""


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    dags = tmp_path_factory.mktemp("dags")
    (dags / "faults.py").write_text(DAG_FILE)
    with running_airflow(tmp_path_factory, dags) as running:
        yield running


def inject(fault, task, rank):
    """Returns once the fault has happened."""
    torchrun, agent, task_process, supervisor = rank.parents()[:4]
    victims = {
        "rank": rank,
        "torchrun": torchrun,
        "agent": agent,
        "task": task_process,
        "supervisor": supervisor,
    }
    if fault in victims:
        victims[fault].kill()
    elif fault == "timeout":
        eventually(lambda: not is_alive(torchrun), "the timeout")
    elif fault == "clear":
        task.clear()
    else:
        task.mark_failed()


def set_timeout(airflow, seconds):
    """The next try reads it as it parses the DAG file."""
    file = airflow.home.dags / "timeout"
    file.write_text(str(seconds)) if seconds else file.unlink(missing_ok=True)


def inject_each_fault(airflow, task, ready_rank, timeout):
    """Breaks one try after another, and yields each fault once nothing of its try is left."""
    for fault, following in zip(FAULTS, [*FAULTS[1:], None], strict=True):
        began = time.monotonic()
        rank = eventually(ready_rank, task.log)
        # The next try must have started when its timeout comes, on a slow machine too.
        seconds = max(timeout, round(2 * (time.monotonic() - began)))
        set_timeout(airflow, seconds if following == "timeout" else None)
        agent = rank.parents()[1]
        family = {agent, *agent.children(recursive=True)}
        inject(fault, task, rank)
        assert wait_until(lambda: not any(map(is_alive, family)), GRACE + SLACK), (fault, task.log())  # noqa: B023
        yield fault, family
        if fault == "mark failed":
            task.wait_for("failed")
            task.wait_for_end_of_run()
            task.clear()


def test_no_process_outlives_any_fault_and_none_is_a_success(airflow, tmp_path):
    script = shutil.copy(SCRIPTS / "stubborn.py", tmp_path)
    settings = {"script": script, "args": [str(tmp_path)], "dataset": regression_dataset(tmp_path)}
    task = airflow.trigger("faults", "train", ranks=4, **settings)

    def ready_rank():
        files = sorted(tmp_path.glob("ready-*"))
        if len(files) < 4 or not (pid := files[3].read_text()):
            return None
        time.sleep(0.5)
        for file in files:
            file.unlink()
        return psutil.Process(int(pid))

    # The agent, torchrun, four ranks and the detached child.
    assert {len(family) for _, family in inject_each_fault(airflow, task, ready_rank, timeout=20)} == {7}

    eventually(ready_rank, task.log)
    task.mark_failed()
    eventually(lambda: not survivors(tmp_path), "the last try to end")
    assert len(task.states_of_tries()) == len(FAULTS) + 1
    assert "success" not in task.states_of_tries()


def test_a_retry_runs_the_snapshot_and_a_clear_runs_the_new_code(airflow, tmp_path):
    (script := tmp_path / "train.py").write_text(DEPLOYS_AND_FAILS)
    settings = {
        "script": str(script),
        "args": [str(script)],
        "dataset": regression_dataset(tmp_path / "data"),
    }
    task = airflow.trigger("faults", "train", **settings)
    task.wait_for("success", "failed")

    assert Path(task.result()["output_uri"], "log.txt").read_text() == "old old "
    assert "The DAG's copy of the code has changed (train.py)" in task.log()
    key = airflow.api.get("/variables/airflow_torch_secret_key").raise_for_status().json()
    assert key["value"] == "***"

    task.wait_for_end_of_run()
    task.clear()
    eventually(lambda: task.states_of_tries() == ["failed", "success", "success"], task.log, pause=1)
    assert Path(task.result()["output_uri"], "log.txt").read_text() == "new "


def test_each_fault_saves_and_the_run_ends_as_an_unbroken_one(airflow, tmp_path):
    dataset, args = regression_dataset(tmp_path), ["--epochs", 80, "--every", 1000]
    expected = resumable_task(tmp_path / "unbroken", dataset, args=args).run()
    folder = resumable_task(tmp_path / "broken", dataset).folder
    (folder / "control/pause").touch()
    settings = {"script": str(folder / "train.py"), "args": args, "env": {"CONTROL": str(folder / "control")}}
    task = airflow.trigger("faults", "train", dataset=dataset, ranks=2, **settings)
    broken, saved = set(), []

    def ready_rank():
        """Rank 1, once this try has taken steps."""
        since_start = task.log().rpartition("Its files go to")[2]
        ranks = [p for p in survivors(folder) if p not in broken and p.environ().get("RANK") == "1"]
        return ranks[0] if ranks and since_start.count("[rank 1] step done") > 2 else None

    for _, family in inject_each_fault(airflow, task, ready_rank, timeout=35):
        broken |= family
        receipts = airflow.home.folder.glob(
            "airflow-torch/runs/faults/*/train/*/checkpoints/*/rank-1-of-2.json"
        )
        saved.append(max(int(receipt.parent.name.rpartition("-")[2]) for receipt in receipts))
    (folder / "control/pause").unlink()
    task.wait_for("success", "failed")

    # With a rank gone there is no whole state left to save.
    gained = [
        fault for fault, before, after in zip(FAULTS, [0, *saved], saved, strict=False) if after > before
    ]
    assert gained == [fault for fault in FAULTS if fault != "rank"]
    assert [
        int(step) for step in re.findall(r"Resumed from the checkpoint of step (\d+)", task.log())
    ] == saved
    assert_same_training(task.result(), expected)
