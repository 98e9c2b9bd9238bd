"""What all operators share: the workspace, the connections, templating, reports and the no-retry rule."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, BaseOperator, XComArg

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.hooks.compatibility import AirflowFailException
from airflow_torch.hooks.form_advice import form_fields, with_form_advice
from airflow_torch.hooks.lineage.task import CarriedBy, TaskLineage, is_enabled
from airflow_torch.reports.report import TaskReport
from airflow_torch.settings.arguments import is_template, is_unset

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.hooks.spark_torch import SparkTorchHook
    from airflow_torch.storage.credentials import Credentials
    from airflow_torch.storage.location import Location
    from airflow_torch.workspace.usage_marks import Usage


class WorkspaceOperator(BaseOperator):
    """The base of this package's operators.

    :param workspace: the path or URI that results go under; by default `[airflow_torch] workspace`
        in Airflow's configuration, else `airflow-torch` under `AIRFLOW_HOME`, which is refused
        under an executor whose disk ends with the task
    :param spark_conn_id: a Spark connection; with None, Spark runs inside the task
    :param spark_conf: Spark settings, which win over the connection's
    :param storage_conn_id: a connection with the credentials of the workspace and the source; with None,
        each host uses its own identity
    :param code: a folder of your own modules to ship, relative to the DAG file
    """

    template_fields: Sequence[str] = ("workspace", "spark_conn_id", "spark_conf", "storage_conn_id", "code")

    def __init__(
        self,
        *,
        workspace: str | os.PathLike[str] | None = None,
        spark_conn_id: str | None = None,
        spark_conf: Mapping[str, Any] | None = None,
        storage_conn_id: str | None = None,
        code: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("multiple_outputs", True)
        super().__init__(**kwargs)
        self.workspace = workspace
        self.spark_conn_id = spark_conn_id
        self.spark_conf = spark_conf
        self.storage_conn_id = storage_conn_id
        self.code = code
        self._killed = False
        self._active_hook: SparkTorchHook | None = None
        self._context: Mapping[str, Any] = {}
        self._lineage = TaskLineage()
        self._form_fields: dict[str, list[str]] = {}

    def execute(self, context: Context) -> dict[str, Any]:
        return self._execute(context, was_deferred=False)

    def _execute(self, context: Context, *, was_deferred: bool) -> dict[str, Any]:
        from airflow_torch.hooks.assets import attach_result
        from airflow_torch.hooks.state_store import publish_report
        from airflow_torch.workspace.usage import track_usage

        self._context, self._lineage = context, TaskLineage()
        self._report = self._new_report(getattr(context.get("ti"), "try_number", 0))
        try:
            with (
                publish_report(self._report, context, was_deferred=was_deferred),
                with_form_advice(self._form_fields),
                track_usage(self._new_usage(context)) as usage,
            ):
                self._mark_paths_in_use([getattr(self, name, None) for name in self.template_fields])
                result = self._run(context)
                usage.succeed(result.get("uri", ""), is_published=bool(self.outlets))
                self._report.succeed(result)
        except Exception as error:
            self._end_lineage({})
            if isinstance(error, ConfigurationError):
                raise AirflowFailException(str(error)) from error
            raise
        self._end_lineage(result)
        attach_result(result, self.outlets, context, self._event_date(context))
        return result

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Airflow's OpenLineage provider calls this once the task has ended, in whatever state."""
        if not self._lineage.is_described and not self._killed:
            self._describe_lineage()
        return self._lineage.for_provider()

    def _note_lineage(self, result: Mapping[str, Any]) -> None:
        """Add what the task has written, and its inputs beside those that it has opened.

        `result` is empty unless it has succeeded.
        """
        self._lineage.outputs.append(result)

    def _end_lineage(self, result: Mapping[str, Any]) -> None:
        self._lineage.result = result
        if is_enabled() and not self._killed:
            self._describe_lineage()

    def _describe_lineage(self) -> None:
        lineage = self._lineage
        try:
            self._note_lineage(lineage.result)
            # The provider reports these only for an operator that reports nothing itself.
            lineage.inputs += [one for one in self.inlets if isinstance(one, Asset)]
            outlets = (one for one in self.outlets if isinstance(one, Asset) and lineage.result)
            lineage.outputs += [CarriedBy(asset, lineage.result) for asset in outlets]
            lineage.describe(self._credentials)
        except Exception as error:
            self.log.warning("The task's lineage cannot be reported: %s", error)

    def _event_date(self, context: Context) -> datetime:
        from airflow_torch.hooks.assets import RunDates

        return RunDates.of(context).as_of

    def _last_published(self, asset: Asset, *, is_required: bool = False) -> Mapping[str, Any] | None:
        """The result that the asset stands for in this DAG run, or None.

        An Asset is also an `os.PathLike`, so tell it apart before taking an argument for a path.
        """
        from airflow_torch.hooks.pinned_results import pinned_result

        result = pinned_result(
            asset, self._context, self._workspace(), self._check_stop, is_required=is_required
        )
        self._mark_paths_in_use([result.get("model_uri"), result.get("uri")] if result else [])
        self._lineage.inputs += [result, CarriedBy(asset, result)]
        return result

    def _new_usage(self, context: Context) -> Usage:
        """This task instance, for the marks that keep cleanup away."""
        from airflow_torch.workspace.usage_marks import Usage

        ti = context.get("ti")
        index = getattr(ti, "map_index", None)
        dag_id, run_id = getattr(ti, "dag_id", self.dag_id), getattr(ti, "run_id", "")
        return Usage(dag_id, run_id, self.task_id, -1 if index is None else index)

    def _new_report(self, try_number: int) -> TaskReport:
        """What the task's tab shows; by default, nothing."""
        return TaskReport(try_number)

    @abstractmethod
    def _run(self, context: Context) -> dict[str, Any]: ...

    def on_kill(self) -> None:
        self._killed = True
        if self._active_hook is not None:
            self._active_hook.cancel()

    def _check_stop(self) -> None:
        """Airflow lets `execute` carry on after `on_kill`."""
        if self._killed:
            raise self._stop_error()

    def _stop_error(self) -> AirflowTorchError:
        return AirflowTorchError("The task was stopped, so no dataset is published.")

    def render_template_fields(self, context: Context, *args: Any, **kwargs: Any) -> None:
        self._form_fields = self._form_fields or form_fields(self)
        super().render_template_fields(context, *args, **kwargs)

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        # Airflow takes a task's output in the dicts of `expand_kwargs` for one that it has fetched already.
        if isinstance(content, XComArg):
            return content.resolve(context)
        # Jinja drops a trailing line break, which would turn a line separator into nothing.
        if isinstance(content, str) and not is_template(content):
            return content
        return super().render_template(content, context, *args, **kwargs)

    def _credentials(self) -> Credentials:
        """Looked up on each call, so that no secret rests on the operator."""
        from airflow_torch.hooks.connections.storage import storage_credentials

        return {} if is_unset(self.storage_conn_id) else storage_credentials(str(self.storage_conn_id))

    def _locate(self, uri: str | os.PathLike[str]) -> Location:
        """If it lies in a dataset or a training run, cleanup leaves that alone until the task has ended."""
        from airflow_torch.storage.credentials import locate
        from airflow_torch.workspace.usage import mark_enclosing_in_use

        location = locate(uri, self._credentials())
        mark_enclosing_in_use(location)
        return location

    def _mark_paths_in_use(self, arguments: Any) -> None:
        """Keep cleanup off each dataset and training run whose path is anywhere in these."""
        from airflow_torch.hooks.workspace import configured_workspace
        from airflow_torch.workspace.usage import mark_paths_in_use

        workspace = configured_workspace() if is_unset(self.workspace) else str(self.workspace)
        mark_paths_in_use(arguments, workspace, self._credentials)

    def _workspace(self) -> Location:
        from airflow_torch.hooks.workspace import check_writable, default_workspace

        uri = default_workspace(self.executor) if is_unset(self.workspace) else self.workspace
        workspace = self._locate(uri or "")
        check_writable(workspace)
        return workspace

    def _open_dataset(self, reference: Any, table_version: Mapping[str, str] | None = None) -> Dataset:
        from airflow_torch.hooks.connections.iceberg import resolve_table
        from airflow_torch.sources.listing import check_workspace_outside
        from airflow_torch.sources.open_dataset import dataset_uri, open_location

        location = self._locate(resolve_table(dataset_uri(reference), self._credentials()))
        check_workspace_outside(location, self._workspace())
        self._lineage.datasets[location.uri] = dataset = open_location(location, table_version or {})
        return dataset

    def _spark_hook(self) -> SparkTorchHook:
        from airflow_torch.hooks.spark_torch import SparkTorchHook

        conn_id = None if is_unset(self.spark_conn_id) else self.spark_conn_id
        return SparkTorchHook(conn_id, spark_conf=self.spark_conf)

    def _dag_folder(self) -> Path:
        """What relative paths start from."""
        return Path(self.dag.fileloc).absolute().parent if self.has_dag() else Path.cwd()

    def _code_folder(self) -> Path | None:
        if self.code is None or is_unset(self.code):
            return None
        folder = Path(os.path.normpath(self._dag_folder() / self.code))
        if not folder.is_dir():
            raise ConfigurationError(
                f"code must be a folder, relative to the DAG file or absolute, and {folder} is not one."
            )
        return folder
