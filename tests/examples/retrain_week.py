"""What a week of dags/retrain.py must show. tests/ui runs it, which saves starting an Airflow."""

import pyarrow.parquet as pq

from tests.support.scheduler import TaskInstance
from tests.support.servers import eventually

TASKS = ("repartition", "prepare", "train", "publish")
SHUFFLED, IN_KM = 9, 13


def wait_for_week(airflow):
    """The tasks, by the day of the month and by name."""

    def ended():
        runs = [run for run in airflow.runs("retrain") if run["end_date"]]
        return runs if len(runs) == 7 else None

    return {
        int(run["logical_date"][8:10]): {
            name: TaskInstance(airflow, "retrain", run["dag_run_id"], name) for name in TASKS
        }
        for run in eventually(ended, "7 days", seconds=900, pause=3)
    }


def published_models(airflow):
    query = {"source_dag_id": "retrain", "order_by": "timestamp"}
    events = airflow.api.get("/assets/events", params=query).json()["asset_events"]
    return [(int(event["extra"]["as_of"][8:10]), event["extra"]["model_uri"]) for event in events]


def check_week(airflow, week):
    states = {day: [task.details()["state"] for task in tasks.values()] for day, tasks in week.items()}
    assert states == {day: ["success"] * 4 for day in range(7, 14)} | {
        SHUFFLED: ["success", "success", "success", "skipped"],
        IN_KM: ["success", "failed", "upstream_failed", "upstream_failed"],
    }
    models = {day: week[day]["train"].result()["model_uri"] for day in (7, 8, 10, 11, 12)}
    assert published_models(airflow) == list(models.items())

    assert "the features are fitted afresh" in week[7]["prepare"].log()
    assert "training starts from scratch" in week[7]["train"].log()
    for day in range(8, IN_KM):
        last = models[max(earlier for earlier in models if earlier < day)]
        _check_warm_day(airflow, day, week[day], last)
    assert "does not reach the floor of 65" in week[SHUFFLED]["publish"].log()
    failure = week[IN_KM]["prepare"].stored_report()["failures"][0]
    assert "'distance'" in failure["summary"] + failure["details"]


def _check_warm_day(airflow, day, tasks, last_model):
    [file] = airflow.home.folder.glob(f"data/*/flights/date=2013-01-{day:02}/*")
    for name in ("repartition", "prepare"):
        assert tasks[name].result()["rows_built"] == pq.read_metadata(file).num_rows, (day, name)
    for name in ("prepare", "train"):
        assert f"air-time-model stands for {last_model}" in tasks[name].log()
    contest = tasks["publish"].xcom("contest")
    assert contest["current_model_uri"] == last_model
    assert (
        f"has {contest['score']:g}, and the current one {contest['current_score']:g}"
        in tasks["publish"].log()
    )
    # No verdict is near enough for another order of rows to turn it. A cold start would score 57.
    if day == SHUFFLED:
        assert contest["score"] > 70
    else:
        assert contest["score"] < min(contest["current_score"] - 2, 50)


def check_clear_of_an_old_day(airflow, week):
    """It neither takes a model from its future nor replaces one."""
    before, prepare, publish = published_models(airflow), week[8]["prepare"], week[8]["publish"]

    for task in (prepare, publish):
        task.clear()
        eventually(lambda task=task: len(task.states_of_tries()) == 2, "the second try", pause=1)
        task.wait_for("success", "skipped", "failed")
        task.wait_for_end_of_run()

    assert prepare.log().count(f"air-time-model stands for {before[0][1]}") == 2
    assert "has a model of a later date" in publish.xcom("contest")["reason"]
    assert published_models(airflow) == before
