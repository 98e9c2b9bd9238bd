"""Stands in for Airflow's record of an asset's events, and for the context of a task in a DAG run."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from airflow_torch.hooks import assets
from airflow_torch.operators.base import WorkspaceOperator
from tests.support.training import StateStore


def day(number):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=number - 1)


class FakeAsset:
    def __init__(self, monkeypatch):
        self.events = []  # the newest first
        monkeypatch.setattr(assets, "latest_events", lambda _, most: self.events[:most])

    def send(self, extra):
        self.events.insert(0, assets.Event(extra, datetime.now(UTC)))

    def run(self, operator, date, run_type="scheduled", started=None):
        """In the DAG run of that day. `xcoms` and `store` then have what the task left there."""
        self.xcoms, self.store = {}, StateStore()
        ids = {"dag_id": "dag", "run_id": f"{run_type}-{date}", "task_id": operator.task_id, "map_index": -1}
        dates = dict.fromkeys(("logical_date", "data_interval_end", "run_after"), day(date))
        context = {
            "ti": SimpleNamespace(**ids, try_number=1, xcom_push=self.xcoms.__setitem__),
            "dag_run": SimpleNamespace(run_type=run_type, start_date=started or datetime.now(UTC), **dates),
            "outlet_events": defaultdict(lambda: SimpleNamespace(extra={})),
            "task_state_store": self.store,
        }
        result = WorkspaceOperator.execute.__wrapped__(operator, context)
        for event in context["outlet_events"].values():
            self.send(event.extra)
        return result
