"""Jobs on a real Slurm, followed by a real scheduler, workers and triggerer, which are killed and stopped."""

import re
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from airflow_torch.storage.location import Location
from tests.support import stores
from tests.support.browser import HOSTILE, look, stat
from tests.support.nvml import pretend_gpus
from tests.support.quick_start import quick_slurm_settings
from tests.support.scheduler import running_airflow
from tests.support.servers import eventually
from tests.support.slurm import slurm_cluster
from tests.support.training import (
    assert_same_training,
    fetched_from,
    regression_dataset,
    resumable_task,
    steps_done,
)
from tests.support.viewer import viewer_of

pytestmark = pytest.mark.slow

GRACE = 10  # as in the DAGs
LONG = ["--epochs", 100, "--every", 1000, "--note", HOSTILE]
# The pretend driver has no CUDA behind it.
PRELUDE = """import json, os, sys
settings = json.loads(os.environ["AIRFLOW_TORCH_SETTINGS"])
os.environ["AIRFLOW_TORCH_SETTINGS"] = json.dumps({**settings, "use_gpus": False})
*sys.argv, _, note = sys.argv
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with slurm_cluster(folder, **quick_slurm_settings(folder)) as running:
        yield running


@pytest.fixture(scope="module")
def store(tmp_path_factory, cluster):
    with stores.minio(tmp_path_factory.mktemp("store"), cluster.gateway) as running:
        yield running


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, cluster, store):
    env = {"AIRFLOW_CONN_LOGIN": cluster.connection(), "AIRFLOW__CORE__PARALLELISM": "6"}
    env |= {"AIRFLOW_CONN_STORE": store.connection, "AIRFLOW__API__AUTO_REFRESH_INTERVAL": "30"}
    with running_airflow(
        tmp_path_factory, Path(__file__).with_name("dags"), triggerer=True, **env
    ) as running:
        yield running


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return regression_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def viewer(airflow):
    with viewer_of(airflow) as opened:
        yield opened


def noting_task(folder, dataset):
    """The resumable script, which also logs its loss under the name in its last argument."""
    task = resumable_task(folder, dataset, args=LONG)
    source = (folder / "train.py").read_text()
    task.write(PRELUDE + source.replace("run.log(loss=loss,", "run.log(**{note: loss}, loss=loss,"))
    return task


@pytest.fixture
def train(airflow, cluster, dataset, tmp_path):
    """Triggers a training that takes a second for each step, until the file control/pause is removed."""
    folder = noting_task(tmp_path, dataset).folder
    (folder / "control/pause").write_text("1")
    settings = {"script": str(folder / "train.py"), "args": LONG, "env": {"CONTROL": str(folder / "control")}}
    yield lambda dag_id, **more: airflow.trigger(dag_id, "train", dataset=dataset, **settings, **more)
    cluster.cancel_all()


def wait_for_more_steps(task):
    before = len(steps_done(task.log()))
    eventually(lambda: len(steps_done(task.log())) > before + 1, task.log, pause=1)


def checkpoints(airflow, task):
    return list(
        airflow.home.folder.glob(f"airflow-torch/runs/*/{task.run_id}*/train/*/checkpoints/*/rank-0*.json")
    )


def test_jobs_outlive_the_worker_the_triggerer_all_of_airflow_and_their_time_limits(
    airflow, cluster, store, viewer, train, dataset, tmp_path
):
    blocker = cluster.run("sbatch", "--parsable", "--gres=gpu:2", "--wrap", "sleep 600").strip()
    before, workspace = len(cluster.submitted()), Location.parse(f"{store.uri}/workspace", store.options)
    driver = [f"export {name}={value}" for name, value in pretend_gpus(tmp_path / "driver", 2).items()]
    on_gpus_and_s3 = {"gpus": 1, "setup": driver, "workspace": workspace.uri, "store": "store"}
    held = train("training", nodes=2, defer=False)
    deferred = train("training", nodes=2, minutes=1, **on_gpus_and_s3)
    with viewer.tab(deferred) as tab:
        expect(tab.locator(".job .alert")).to_contain_text("is pending: Resources. It is next")
        expect(stat(tab, "State")).to_have_text(re.compile(r"Waiting for \d"))
        assert (stat(tab, "Nodes").inner_text(), stat(tab, "GPU hours").count()) == ("2 asked for", 0)
        look(viewer.page, "slurm-waiting")
    released = time.time()
    cluster.run("scancel", blocker)
    wait_for_more_steps(held)

    airflow.task_processes(held)[0].terminate()  # as at a redeploy
    eventually(lambda: "Attaching" in held.log(), held.log)
    wait_for_more_steps(held)
    for process in airflow.task_processes(held):
        process.kill()
    airflow.kill("triggerer")
    airflow.start("triggerer")
    wait_for_more_steps(deferred)
    assert deferred.details()["state"] == "deferred"
    last = steps_done(deferred.log())[-1]
    eventually(lambda: deferred.xcom("airflow_torch")["progress"].get("step", 0) > last, "the tab", pause=1)
    wait_for_more_steps(held)
    with viewer.tab(held) as tab:  # of its third try
        expect(stat(tab, "State")).to_have_text("Running")
        expect(stat(tab, "Nodes")).to_have_text("n1, n2")
        title = tab.locator(".job h2").inner_text()

    airflow.kill_all()
    back_at = time.monotonic() + 60
    expected = noting_task(tmp_path / "unbroken", dataset).run()
    time.sleep(max(back_at - time.monotonic(), 0))
    for name in ("api", "scheduler", "triggerer"):
        airflow.start(name)
    eventually(lambda: max(job["restarts"] for job in cluster.jobs()) >= 3, "three time limits", pause=1)
    with viewer.tab(deferred) as tab:
        causes = tab.locator("tr", has_text=re.compile(r"SlurmStopped on n\d: its time limit is near"))
        expect(causes.nth(2)).to_be_visible()  # nobody watched as some of them came
        expect(stat(tab, "Newest checkpoint")).to_have_text(re.compile(r"^Step \d+, [\d.]+ s ago"))
        shown = deferred.xcom("airflow_torch")
        assert shown["progress"]["step"] >= shown["saved"]["step"]
        expect(tab.get_by_role("cell", name="Pretend A100")).to_have_count(2)
        expect(tab.locator("figure h3", has_text=HOSTILE)).to_be_visible()
        expect(tab.get_by_role("cell", name=HOSTILE)).to_be_visible()
        expect(stat(tab, "GPU hours")).to_have_text(re.compile(r"^0\.\d+$"))
        (tmp_path / "control/pause").unlink()
        look(viewer.page, "slurm-restarted")

    for task in (held, deferred):
        task.wait_for("success", "failed")
        result = task.result() if task is held else fetched_from(workspace, task.result(), tmp_path / "copy")
        assert_same_training(result, expected)
        # A step that ends in a last checkpoint prints nothing.
        missing = set(range(1, expected["steps"] + 1)) - set(steps_done(task.log(), rank=1))
        assert {f"saved a last checkpoint at step {step}." in task.log() for step in missing} <= {True}
        report = task.stored_report()
        assert (report["state"], report["progress"]["step"]) == ("success", expected["steps"])
        assert task.xcom("airflow_torch") is None
        assert report["jobs"]["current"]["id"] == result["job_id"]
        assert len(report["jobs"]["restarts"]) == result["restarts"]
    assert title == f"Slurm job {held.result()['job_id']}"
    # Each of its minutes has 35 s of training, and Slurm makes it wait for 5 s or more in between.
    summary, restarts = report["summary"], result["restarts"]
    assert 30 * restarts < summary["gpu_seconds"] / 2 <= summary["seconds"] + 0.1
    assert summary["seconds"] < time.time() - released - 5 * restarts
    assert sorted(task.result()["job_id"] for task in (held, deferred)) == sorted(
        cluster.submitted()[before:]
    )
    assert (held.result()["resumed_from"], held.result()["restarts"]) == (None, 0)
    assert len(held.states_of_tries()) >= 4
    assert (deferred.states_of_tries(), deferred.result()["restarts"] >= 3) == (["success"], True)


def test_what_a_person_or_a_timeout_stops_saves_and_stops(airflow, cluster, viewer, train):
    timed = [train("timed", defer=defer) for defer in (True, False)]
    for task in timed:  # before the others take the CPU
        eventually(lambda: steps_done(task.log()), task.log, pause=1)  # noqa: B023
    ways = [(way, defer) for way in ("mark_failed", "mark_success", "clear") for defer in (True, False)]
    tasks = {(way, defer): train("stopped", defer=defer) for way, defer in ways}
    for task in timed:
        task.wait_for("failed")
        assert checkpoints(airflow, task)
        assert task.stored_report()["failures"][-1]["type"] == "AirflowTaskTimeout"
        assert task.stored_report()["summary"]["seconds"] < 45 + GRACE
    for task in tasks.values():
        wait_for_more_steps(task)
    marked = tasks["mark_success", True]
    eventually(lambda: marked.xcom("airflow_torch")["progress"].get("epoch"), "the tab", pause=1)
    airflow.pause("stopped")  # or a clear would submit the next job

    for (way, _), task in tasks.items():
        getattr(task, way)()

    eventually(lambda: not cluster.jobs(), lambda: f"an empty queue: {cluster.jobs()}", seconds=GRACE + 30)
    assert [way for way, task in tasks.items() if not checkpoints(airflow, task)] == []
    with viewer.tab(marked) as tab:
        expect(stat(tab, "Progress")).to_have_text(re.compile(r"^Stopped at epoch \d+ of 100$"))
        look(viewer.page, "slurm-marked-as-success")


def test_twenty_deferred_jobs_need_one_worker_slot(airflow, cluster, tmp_path):
    airflow.kill("scheduler")
    airflow.home.env["AIRFLOW__CORE__PARALLELISM"] = "1"
    airflow.start("scheduler")
    script = tmp_path / "train.py"
    script.write_text(f"import os, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(1)")
    tasks = [airflow.trigger("training", "train", script=str(script)) for _ in range(20)]
    for task in tasks:
        task.wait_for("deferred")
    assert sorted(job["state"] for job in cluster.jobs()) == ["PENDING"] * 12 + ["RUNNING"] * 8
    notes = lambda: [task.xcom("airflow_torch")["jobs"]["current"]["why"] or "" for task in tasks]  # noqa: E731
    eventually(lambda: sum("is pending: " in note for note in notes()) == 12, notes, pause=3)

    airflow.trigger("other", "other").wait_for("success")

    assert {task.details()["state"] for task in tasks} == {"deferred"}
    (tmp_path / "go").touch()
    for task in tasks:
        task.wait_for("success", "failed")
        assert task.states_of_tries() == ["success"]
