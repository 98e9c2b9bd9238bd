"""PublishOperator: announces a model, but only if it beats the last one that was announced."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from airflow.sdk import Asset
from pydantic import Field

from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError
from airflow_torch.hooks.compatibility import AirflowSkipException
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.validation import Arguments

if TYPE_CHECKING:
    from airflow.sdk import Context


class PublishArguments(Arguments):
    mode: Literal["min", "max"]
    margin: float = Field(ge=0)


class PublishOperator(WorkspaceOperator):
    """Sends a training result out as an event of the asset in `outlets`, if it beats that asset's last.

    Otherwise the task is skipped, so the asset keeps its model and nothing downstream runs. Tasks that
    publish to one asset wait for each other in their `workspace`, which by default is the model's.

    :param model: a training task's result
    :param metric: the name of a metric that the run logged; its last value is compared. If no earlier event
        has it, the model is published
    :param mode: "min" if lower is better, "max" if higher is
    :param margin: by how much the new value must be better
    """

    template_fields: Sequence[str] = (*WorkspaceOperator.template_fields, "model", "metric", "mode", "margin")
    ui_color = "#d9ead3"

    def __init__(self, *, model: Any, metric: str, mode: str, margin: float | str = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.metric = metric
        self.mode = mode
        self.margin = margin
        if len(self.outlets) != 1 or not isinstance(self.outlets[0], Asset):
            raise ConfigurationError('PublishOperator needs one asset, as in outlets=[Asset("my-model")].')

    def _run(self, context: Context) -> dict[str, Any]:
        from airflow_torch.hooks.assets import latest_event_extras
        from airflow_torch.workspace.publish import PublishRule
        from airflow_torch.workspace.runs import mark_published

        arguments = PublishArguments.from_operator(self)
        rule = PublishRule(self.metric, arguments.mode == "max", arguments.margin)
        if (score := rule.score(self.model)) is None:
            self._skip(f"{self.metric} is not finite.")
        with self._lock_asset(context):
            last = rule.last_score(lambda most: latest_event_extras(self.outlets[0], most))
            if reason := rule.reason_to_skip(score, last):
                self._skip(reason)
            if not self._locate(self.model["model_uri"] or self.model["output_uri"]).exists():
                raise DataError(f"The model of the run {self.model['uri']} is not there. Train it again.")
            mark_published(self._locate(self.model["uri"]))
        against = "it is the first with that metric" if last is None else f"the last model had {last:g}"
        self.log.info("Published with %s %g; %s.", self.metric, score, against)
        return dict(self.model)

    def _lock_asset(self, context: Context) -> AbstractContextManager[None]:
        """From here until Airflow has recorded this task's event, no other task compares."""
        from airflow_torch.hooks.task_process import supervisor_pid
        from airflow_torch.workspace.publish import Publisher, lock_asset
        from airflow_torch.workspace.usage import find_enclosing_workspace

        count = getattr(context.get("ti"), "get_ti_count", None)  # None outside Airflow

        def is_running(who: Publisher) -> bool:
            task = {"run_ids": [who.run_id], "task_ids": [who.task_id], "map_index": who.map_index}
            return bool(count and count(who.dag_id, states=["running"], **task))

        workspace = None
        if is_unset(self.workspace):
            workspace = find_enclosing_workspace(self._locate(self.model["uri"]))
        task, tries = self._new_usage(context), getattr(context.get("ti"), "try_number", 0)
        me = Publisher(task.dag_id, task.run_id, task.task_id, task.map_index, tries, bool(supervisor_pid()))
        return lock_asset(
            workspace or self._workspace(), self.outlets[0].name, me, is_running, self._check_stop
        )

    def _stop_error(self) -> AirflowTorchError:
        return AirflowTorchError("The task was stopped, so the model is not published.")

    def _skip(self, reason: str) -> NoReturn:
        self.log.info("Not published: %s", reason)  # Airflow's own line says only that it skips
        raise AirflowSkipException(reason)
