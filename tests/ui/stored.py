"""Gives the runs of a paused DAG the reports that trainings would have left, without training."""

import json
from datetime import UTC, datetime, timedelta

from sqlalchemy import NullPool, create_engine, text

from airflow_torch.hooks.state_store import KEY
from airflow_torch.metrics.curves import Bucket, Curves
from airflow_torch.reports.contest import ContestReport
from airflow_torch.reports.training import TrainingReport
from tests.support.servers import eventually


def model_of(name):
    return f"/workspace/runs/{name}/model.safetensors"


def training(name, metrics, settings, *, state="success", room=60_000):
    """`metrics` has each one's values, from step 1 on."""
    curves, report = Curves(), TrainingReport(1)
    for metric, values in metrics.items():
        buckets = [Bucket(step, 1, one, one, one, one is None) for step, one in enumerate(values, 1)]
        curves.extend(metric, buckets, values[-1])
    dataset = {"name": None, "uri": "/workspace/data", "fingerprint": "5ca1ab1e", "rows": {"train": 1200}}
    model = model_of(name) if state == "success" else None
    document = report.document(room)
    document["summary"] |= {
        "settings": settings,
        "metrics": [{"name": metric, **values} for metric, values in curves.extremes().items()],
        "seconds": 75,
        "datasets": [dataset],
        "model": model,
    }
    own = {"state": state, "uri": f"/workspace/runs/{name}", "model_uri": model, "metric_count": len(metrics)}
    return document | own | curves.pack(room)


def contest(name, metric, mode, score, reason=None):
    report = ContestReport(1)
    report.contest = {"metric": metric, "mode": mode, "score": score, "reason": reason, "dataset": None}
    report.contest |= {"model_uri": model_of(name), "published": reason is None}
    report.succeed({})
    return report.document(64_000)


def date_of(day):
    return datetime(2020, 3, 1, tzinfo=UTC) + timedelta(days=day - 1)


class StoredDag:
    """The run of day 1 is `day1`, for 1 March 2020. What Airflow's API cannot set is set in its database."""

    def __init__(self, ui, dag_id):
        self._api, self._dag_id = ui.api, dag_id
        self._database = create_engine(ui.home.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"], poolclass=NullPool)
        eventually(lambda: self._api.get(f"/dags/{dag_id}").is_success, "the DAG to be parsed", pause=1)

    def add_run(self, day, run_type="scheduled"):
        when = date_of(day).isoformat()
        body = {"dag_run_id": f"day{day}", "logical_date": when, "run_after": when}
        self._api.post(f"/dags/{self._dag_id}/dagRuns", json=body).raise_for_status()
        self._update("dag_run", day, "state = 'success', run_type = :kind", kind=run_type)
        self._update("task_instance", day, "state = 'success', try_number = 1")

    def store(self, day, task_id, report, map_index=-1):
        path = f"{self._instance(day, task_id)}/state-store/{KEY}?map_index={map_index}"
        self._api.put(path, json={"value": report}).raise_for_status()

    def set_state(self, day, task_id, state):
        self._update("task_instance", day, "state = :state", "AND task_id = :task", state=state, task=task_id)

    def defer(self, day, task_id, report):
        # As the SDK stores it. The REST API would store the text of its JSON.
        self._sql(
            "INSERT INTO xcom (dag_run_id, dag_id, run_id, task_id, map_index, key, value, timestamp) "
            "SELECT id, dag_id, run_id, :task, -1, :key, CAST(:value AS jsonb), now() FROM dag_run "
            "WHERE dag_id = :dag AND run_id = :run",
            run=f"day{day}",
            task=task_id,
            key=KEY,
            value=json.dumps(report),
        )
        # One with no trigger would be failed by the scheduler. This is the state just after its trigger.
        self.set_state(day, task_id, "scheduled")

    def publish(self, asset, name, day, sender=None):
        extra = {"uri": f"/workspace/runs/{name}", "model_uri": model_of(name), "as_of": str(date_of(day))}
        self._sql(
            "INSERT INTO asset_event (asset_id, extra, source_dag_id, timestamp) "
            "SELECT id, CAST(:extra AS json), :sender, now() FROM asset WHERE name = :asset",
            asset=asset,
            extra=json.dumps(extra),
            sender=sender or self._dag_id,
        )

    def _instance(self, day, task_id):
        return f"/dags/{self._dag_id}/dagRuns/day{day}/taskInstances/{task_id}"

    def _update(self, table, day, columns, only="", **values):
        where = f"dag_id = :dag AND run_id = :run {only}"
        self._sql(f"UPDATE {table} SET {columns} WHERE {where}", run=f"day{day}", **values)

    def _sql(self, statement, **values):
        with self._database.begin() as connection:
            assert connection.execute(text(statement), {"dag": self._dag_id, **values}).rowcount
