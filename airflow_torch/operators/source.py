"""What the operators that read a Spark source share: its arguments, and the steps from it to a dataset."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.reports.source import SourceReport
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.functions import check_kwargs, may_reuse

if TYPE_CHECKING:
    from airflow.sdk import Context
    from pyspark.sql import SparkSession

    from airflow_torch.datasets.commit import PendingDataset
    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.hooks.spark_torch import SparkTorchHook
    from airflow_torch.sources.listing import Source
    from airflow_torch.spark.settings import SparkSettings
    from airflow_torch.spark.sources.written import WrittenShards
    from airflow_torch.storage.location import Location


class SourceOperator(WorkspaceOperator):
    """The base of the operators that read a source with Spark, and write a Parquet dataset.

    :param source: a path, URI or glob, relative to the DAG file; an operator's Parquet dataset; or a list
        of these. Or a JDBC URL, with `table` or `sql`
    :param source_conn_id: a database's connection, from which `table` or `sql` is read over JDBC; or an
        Iceberg catalog's, which has `table`
    :param table: a table in Spark's catalog, instead of `source`
    :param sql: a Spark SQL query, instead of `source`
    :param format: "parquet", "orc", "csv", "json", "conll", "imagefolder", "binaryFile", "delta", "iceberg"
        or another Spark format; by default from the files' names and first bytes
    :param options: options of Spark's reader; for CSV, they win over what is detected, and for a table
        they choose a snapshot
    :param window: the partitions to read, as `{column: (first, last)}`, with both ends included and None for
        an open one. `"year/month/day"` compares several columns with a date
    :param source_schema: the files' columns as Spark DDL, such as "id BIGINT, name STRING"
    :param max_bad_rows: how many bad rows of CSV are set aside before the task fails
    :param source_version: names the state of data that cannot be listed, such as a table or what `refine`
        joins, so that the result can be reused
    :param refine: a function from a Spark DataFrame to a DataFrame, applied to the source first. A filter
        here skips files only by partition columns
    :param refine_kwargs: keyword arguments for `refine`
    :param reuse: True says that your functions depend only on their arguments and code, so that a stored
        result may be returned. By default, a task that has a function builds again; with False, any does
    """

    template_fields: Sequence[str] = (
        *WorkspaceOperator.template_fields,
        *("source", "source_conn_id", "table", "sql", "format", "options", "source_schema", "source_version"),
        *("window", "max_bad_rows", "refine_kwargs", "reuse"),
    )
    template_fields_renderers = {"sql": "sql"}  # noqa: RUF012
    _report: SourceReport

    def __init__(
        self,
        *,
        source: Any = None,
        source_conn_id: str | None = None,
        table: str | None = None,
        sql: str | None = None,
        format: str | None = None,  # noqa: A002
        options: Mapping[str, Any] | None = None,
        window: Mapping[str, Sequence[Any]] | None = None,
        source_schema: str | None = None,
        max_bad_rows: int | str = 0,
        source_version: Any = None,
        refine: Callable[..., Any] | None = None,
        refine_kwargs: Mapping[str, Any] | None = None,
        reuse: bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.source_conn_id = source_conn_id
        self.table = table
        self.sql = sql
        self.format = format
        self.options = options
        self.window = window
        self.source_schema = source_schema
        self.max_bad_rows = max_bad_rows
        self.source_version = source_version
        self.refine = refine
        self.refine_kwargs = refine_kwargs
        self.reuse = reuse

    @abstractmethod
    def _config(self) -> Any:
        """The checked arguments, as a `SourceConfig` that has a `reuse_key`."""

    @abstractmethod
    def _open_job(
        self, session: SparkSession, config: Any, settings: SparkSettings, workspace: Location
    ) -> AbstractContextManager[Any]:
        """The job has `is_reusable`, and is passed to `_write`."""

    def _write(self, job: Any, attempt: PendingDataset) -> WrittenShards:
        return job.write(attempt.folder)

    def _user_functions(self) -> dict[str, Any]:
        """By the name of the argument."""
        return {"refine": self.refine}

    def _new_report(self, try_number: int) -> SourceReport:
        return SourceReport(try_number)

    def _run(self, context: Context) -> dict[str, Any]:
        from airflow_torch.datasets.commit import clear_leftovers, find_reusable
        from airflow_torch.spark.sources.row_balance import RowBalance
        from airflow_torch.storage.disk_full import explain_disk_full

        self._active_hook = hook = self._spark_hook()
        try:
            with explain_disk_full():
                reuse, settings = may_reuse(self.reuse, **self._user_functions()), hook.settings()
                workspace, config = self._workspace(), self._config()
                self._show_inputs(config)
                clear_leftovers(workspace)
                # A result that may not be reused gets no key. With reuse=False, it replaces the stored one.
                key = config.reuse_key(settings) if reuse or not is_unset(self.reuse) else None
                reused = find_reusable(workspace, key) if reuse and key else None
                dataset, built = (
                    (reused, 0) if reused else self._build_dataset(hook, config, workspace, key, reuse)
                )
        finally:
            self._active_hook = None
        result = self._result(dataset, reused=reused is not None) | {"rows_built": built}
        rows = sum(dataset.rows.values())
        balance = RowBalance.of(dataset.manifest.details, rows, has_refine=self.refine is not None)
        self._report.show_rows(balance)
        self._report.show(dataset, reused=reused is not None, rows_built=built, rows_reused=rows - built)
        self.log.info("%s", balance)
        self._log_result(result)
        return result

    def _show_inputs(self, config: Any) -> None:
        from airflow_torch.spark.sources.description import describe_source

        self._report.show_source(described := describe_source(config))
        state = "".join(f", {key} {described[key]}" for key in ("snapshot", "window") if described[key])
        self.log.info("The source is %s%s.", ", ".join(described["names"]), state)

    def _log_result(self, result: Mapping[str, Any]) -> None:
        verb = "Nothing has changed, so this dataset is reused" if result["reused"] else "Wrote the dataset"
        self.log.info("%s: %s, with rows %s.", verb, result["uri"], result["rows"])

    def _result(self, dataset: Dataset, *, reused: bool) -> dict[str, Any]:
        from airflow_torch.datasets.commit import dataset_result

        return dataset_result(dataset, reused=reused)

    def _build_dataset(
        self, hook: SparkTorchHook, config: Any, workspace: Location, key: str | None, reuse: bool
    ) -> tuple[Dataset, int]:
        """And how many rows were built. It is stored under the key, if that covers all that is read."""
        from airflow_torch.datasets.commit import begin_dataset

        self._check_stop()
        self._report.begin_stage("Starting Spark")
        # The attempt ends after the session, so that no task writes to it once it is cleared away.
        with ExitStack() as attempts:
            with hook.session(short_job=config.source.is_small) as session:
                # Only now: the hook has checked that pyspark can be imported.
                from airflow_torch.spark.session import track_task_progress

                with (
                    track_task_progress(session, self._report.advance),
                    self._open_job(session, config, hook.settings(), workspace) as job,
                ):
                    key = key if key and job.is_reusable else None
                    attempt = attempts.enter_context(begin_dataset(workspace, key))
                    written = self._write(job, attempt)
            self._check_stop()
            return written.commit(attempt), written.rows_built

    def _source_fields(self) -> dict[str, Any]:
        """The fields of a `SourceConfig`."""
        purpose = "from a Spark DataFrame to a DataFrame"
        return {
            "refine": self.refine,
            "refine_kwargs": check_kwargs("refine", self.refine, self.refine_kwargs, purpose, "a DataFrame"),
            "source_version": _text_or_none(self.source_version),
            "code": self._code_folder(),
            "source": self._source(),
        }

    def _source(self) -> Source:
        from airflow_torch.hooks.sources import SourceArguments, resolve_source

        arguments = SourceArguments(
            source=self.source,
            source_conn_id=_text_or_none(self.source_conn_id),
            storage_conn_id=_text_or_none(self.storage_conn_id),
            table=_text_or_none(self.table),
            sql=_text_or_none(self.sql),
            format=_text_or_none(self.format),
            options=self.options,
            source_schema=_text_or_none(self.source_schema),
            max_bad_rows=self.max_bad_rows,
            window=self.window,
        )
        source = resolve_source(arguments, self._credentials(), self._dag_folder(), self._workspace)
        self._lineage.source = source
        return source

    def _note_lineage(self, result: Mapping[str, Any]) -> None:
        super()._note_lineage(result)
        lineage = self._lineage
        lineage.source_version, lineage.keeps_rows = _text_or_none(self.source_version), self.refine is None
        if lineage.source and (lineage.source.table or lineage.source.sql):
            lineage.spark = self._spark_hook().settings().conf, _text_or_none(self.spark_conn_id)


def _text_or_none(value: Any) -> str | None:
    return None if is_unset(value) else str(value).strip()
