"""What the tab shows of a task that publishes: both models' scores, and the verdict."""

from collections.abc import Mapping
from typing import Any

from airflow_torch.reports.report import TaskReport, shrunk


class ContestReport(TaskReport):
    kind = "contest"
    contest: Mapping[str, Any] | None = None  # as in the task's result
    asset: str | None = None
    training_uri: str | None = None  # the run folder of the new model

    def _body(self, room: int) -> dict[str, Any]:
        body = {"contest": self.contest, "asset": self.asset, "training_uri": self.training_uri}
        return shrunk(body | {"failures": self._failures}, room)
