"""Jobs on a real Slurm, followed by a real scheduler, workers and triggerer, which are killed and stopped."""

import time
from pathlib import Path

import pytest

from tests.support.quick_start import quick_slurm_settings
from tests.support.scheduler import running_airflow
from tests.support.servers import eventually
from tests.support.slurm import slurm_cluster
from tests.support.training import assert_same_training, regression_dataset, resumable_task, steps_done

pytestmark = pytest.mark.slow

GRACE = 10  # as in the DAGs
LONG = ["--epochs", 100, "--every", 1000]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with slurm_cluster(folder, **quick_slurm_settings(folder)) as running:
        yield running


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, cluster):
    env = {"AIRFLOW_CONN_LOGIN": cluster.connection(), "AIRFLOW__CORE__PARALLELISM": "6"}
    with running_airflow(
        tmp_path_factory, Path(__file__).with_name("dags"), triggerer=True, **env
    ) as running:
        yield running


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return regression_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture
def train(airflow, cluster, dataset, tmp_path):
    """Triggers a training that takes a second for each step, until the file control/pause is removed."""
    folder = resumable_task(tmp_path, dataset).folder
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
    airflow, cluster, train, dataset, tmp_path
):
    expected = resumable_task(tmp_path / "unbroken", dataset, args=LONG).run()
    before = len(cluster.submitted())
    held, deferred = train("training", nodes=2, defer=False), train("training", nodes=2, minutes=1)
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

    airflow.kill_all()
    time.sleep(60)
    for name in ("api", "scheduler", "triggerer"):
        airflow.start(name)
    eventually(lambda: max(job["restarts"] for job in cluster.jobs()) >= 3, "three time limits", pause=1)
    (tmp_path / "control/pause").unlink()

    for task in (held, deferred):
        task.wait_for("success", "failed")
        assert_same_training(task.result(), expected)
        # A step that ends in a last checkpoint prints nothing.
        missing = set(range(1, expected["steps"] + 1)) - set(steps_done(task.log(), rank=1))
        assert {f"saved a last checkpoint at step {step}." in task.log() for step in missing} <= {True}
        report = task.stored_report()
        assert (report["state"], report["progress"]["step"]) == ("success", expected["steps"])
        assert task.xcom("airflow_torch") is None
    assert sorted(task.result()["job_id"] for task in (held, deferred)) == sorted(
        cluster.submitted()[before:]
    )
    assert (held.result()["resumed_from"], held.result()["restarts"]) == (None, 0)
    assert len(held.states_of_tries()) >= 4
    assert (deferred.states_of_tries(), deferred.result()["restarts"] >= 3) == (["success"], True)


def test_what_a_person_stops_saves_and_stops(airflow, cluster, train):
    ways = [(way, defer) for way in ("mark_failed", "mark_success", "clear") for defer in (True, False)]
    tasks = {(way, defer): train("stopped", defer=defer) for way, defer in ways}
    for task in tasks.values():
        wait_for_more_steps(task)
    airflow.pause("stopped")  # or a clear would submit the next job

    for (way, _), task in tasks.items():
        getattr(task, way)()

    eventually(lambda: not cluster.jobs(), lambda: f"an empty queue: {cluster.jobs()}", seconds=GRACE + 30)
    assert [way for way, task in tasks.items() if not checkpoints(airflow, task)] == []


def test_a_timeout_saves_and_stops(airflow, cluster, train):
    tasks = [train("timed", defer=defer) for defer in (True, False)]
    for task in tasks:
        eventually(lambda: "Submitted" in task.log(), task.log)  # noqa: B023

    eventually(
        lambda: not cluster.jobs(), lambda: f"an empty queue: {cluster.jobs()}", seconds=45 + GRACE + 30
    )

    for task in tasks:
        task.wait_for("failed")
        assert checkpoints(airflow, task)
        assert task.stored_report()["failures"][-1]["type"] == "AirflowTaskTimeout"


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
    notes = lambda: [task.xcom("airflow_torch")["note"] or "" for task in tasks]  # noqa: E731
    eventually(lambda: sum("is pending: " in note for note in notes()) == 12, notes, pause=3)

    airflow.trigger("other", "other").wait_for("success")

    assert {task.details()["state"] for task in tasks} == {"deferred"}
    (tmp_path / "go").touch()
    for task in tasks:
        task.wait_for("success", "failed")
        assert task.states_of_tries() == ["success"]
