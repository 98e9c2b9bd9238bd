"""What the tab shows of a task that publishes: both models' scores, and the verdict."""

from collections.abc import Mapping
from typing import Any

from airflow_torch.reports.report import TaskReport, shrunk


class ContestReport(TaskReport):
    kind = "contest"
    contest: Mapping[str, Any] | None = None  # as in the task's result

    def _body(self, room: int) -> dict[str, Any]:
        return shrunk({"contest": self.contest, "failures": self._failures}, room)
