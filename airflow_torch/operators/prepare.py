"""Decides what a row looks like: encodes a dataset as numbers, ready for the loader."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import Asset

from airflow_torch.errors import ConfigurationError
from airflow_torch.features import Feature
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.reports.prepare import PrepareReport
from airflow_torch.settings.arguments import as_int, is_unset
from airflow_torch.settings.validation import Arguments

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.prepare.chunks import Chunk
    from airflow_torch.prepare.config import PrepareConfig
    from airflow_torch.prepare.drift import Drift
    from airflow_torch.prepare.encoding.fitted import Fitted
    from airflow_torch.prepare.profile import Profile
    from airflow_torch.prepare.tasks import ChunkTask, Mapper
    from airflow_torch.storage.location import Location

# Spark returns a job's results at its end. A long stage is several jobs, so that a kill spares some parts.
_LEAST_SPARK_TASKS, _MOST_SPARK_JOBS = 256, 8


class PrepareArguments(Arguments):
    compression: Literal["auto", "none", "lz4", "zstd"] = "auto"


class PrepareOperator(WorkspaceOperator):
    """Encodes every split of a dataset, with features fitted on `train` alone. The rows keep their order.

    The work runs on Spark if `spark_conn_id` is set, and else on this machine's cores, with no JVM.
    The result holds `version`, `uri`, `fingerprint`, `rows`, `reused`, `rows_built` and `drift`.

    :param dataset: an operator's result, its `uri`, or a path to plain Parquet. One task reads each row
        group, so repartition a giant one first
    :param features: what to store, by name, such as `{"x": features.Numeric(["age"])}`
    :param fitted_from: a training result, its `model_uri`, a prepared dataset, or an `Asset` for the last
        of these that it carried. Its scales and ids are kept, and new values and classes are appended.
        None, or an asset that has carried none yet, fits afresh.
    :param max_drift: how far new rows may differ from those of `fitted_from` before the task fails, such as
        `{"shift": 1, "nulls": 0.1, "unseen": 0.2, "rows": 2, "columns": {"hour": {"shift": False}}}`. `shift`
        is in standard deviations, `nulls` and `unseen` are rises of a share, and `rows` is a factor. What is
        left out has a default that follows from the column's past. False only reports the figures.
    :param transform: a function from a `pyarrow.RecordBatch` to a dict of arrays, which may drop or add
        rows. With `features` too, it runs first, and the features read its output.
    :param transform_kwargs: keyword arguments for `transform`; these may be templates
    :param prefetch_files: a column of paths or URIs, or a list of such columns. `transform` and `features`
        find the files' bytes in their place. `{"image": "image_uri"}` adds a column and keeps the URIs.
    :param prefetch_folders: a folder, or several, that hold all the local files that rows may name.
        Without it, the rows of a remote dataset may name none.
    :param max_bad_rows: how many rows with a broken picture, for `features.Image`, are set aside before the
        task fails. They are listed in the dataset's `bad_rows.json`
    :param compression: "auto" is zstd on a remote workspace where that saves a quarter, and else no codec;
        or "lz4", "zstd" or "none". All but "none" also store integers in the narrowest type that holds them.
    :param reuse: by default a dataset is reused if nothing has changed and there is no `transform`, and
        else its parts whose rows have not changed. True says that `transform` treats each row by itself, and
        depends only on its arguments and code. False always builds again.
    """

    template_fields: Sequence[str] = (
        *WorkspaceOperator.template_fields,
        *("dataset", "features", "fitted_from", "transform_kwargs", "prefetch_files", "prefetch_folders"),
        *("max_drift", "max_bad_rows", "compression", "reuse"),
    )
    _report: PrepareReport

    def __init__(
        self,
        *,
        dataset: Any,
        features: Mapping[str, Feature] | None = None,
        fitted_from: Any = None,
        max_drift: Mapping[str, Any] | bool | str | None = None,
        transform: Callable[..., Any] | None = None,
        transform_kwargs: Mapping[str, Any] | None = None,
        prefetch_files: str | Sequence[str] | Mapping[str, str] | None = None,
        prefetch_folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        max_bad_rows: int | str = 0,
        compression: str | None = "auto",
        reuse: bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dataset = dataset
        self.features = features
        self.fitted_from = fitted_from
        self.max_drift = max_drift
        self.transform = transform
        self.transform_kwargs = transform_kwargs
        self.prefetch_files = prefetch_files
        self.prefetch_folders = prefetch_folders
        self.max_bad_rows = max_bad_rows
        self.compression = compression
        self.reuse = reuse

    def _new_report(self, try_number: int) -> PrepareReport:
        return PrepareReport(try_number)

    def _run(self, context: Context) -> dict[str, Any]:
        from airflow_torch.datasets.commit import dataset_result
        from airflow_torch.prepare.job import reuse_or_prepare
        from airflow_torch.storage.disk_full import explain_disk_full

        figures = None

        def show_drift(drift: Drift) -> None:
            nonlocal figures
            figures = drift.to_json()
            self._report.show_drift(figures, drift.exceeded())
            self.log.info("Compared %s new rows with those of fitted_from.", f"{figures['rows']:,}")

        with explain_disk_full():
            workspace, source = self._workspace(), self._open_dataset(self.dataset)
            config, code = self._config(source), self._code_folder()
            if config.features and not config.earlier:
                self._report.show_fresh_fit()
            dataset, reused, rows_built, rows_reused, parts = reuse_or_prepare(
                source,
                config,
                workspace,
                reuse=self.reuse,
                code=code,
                open_mapper=lambda: self._open_mapper(code, workspace, source.folder),
                check_stop=self._check_stop,
                show_drift=show_drift,
            )
        if reused:
            self.log.info("Nothing has changed, so %s is reused.", dataset.uri)
        else:
            self.log.info("Wrote %s, with the rows %s.", dataset.uri, dataset.rows)
        if rows_reused and not reused:
            self.log.info("Built %s rows, and reused %s.", f"{rows_built:,}", f"{rows_reused:,}")
        self._report.show_parts(*parts)
        self._report.show(dataset, reused=reused, rows_built=rows_built, rows_reused=rows_reused)
        return {**dataset_result(dataset, reused=reused), "rows_built": rows_built, "drift": figures}

    def _note_lineage(self, result: Mapping[str, Any]) -> None:
        super()._note_lineage(result)
        self._lineage.inputs.append(self.fitted_from)

    def _config(self, source: Dataset) -> PrepareConfig:
        from airflow_torch.hooks.secrets import redact_secrets
        from airflow_torch.masking import SecretFinder
        from airflow_torch.prepare.config import PrepareConfig
        from airflow_torch.prepare.drift import DriftLimits
        from airflow_torch.prepare.encoding.fitted import check_features
        from airflow_torch.prepare.file_access import has_remote_rows
        from airflow_torch.prepare.files import FileColumns
        from airflow_torch.prepare.tasks import columns_of
        from airflow_torch.prepare.transform import Transform
        from airflow_torch.sources.delimited.options import MOST_BAD_ROWS

        remote = has_remote_rows(source)
        files = FileColumns.from_arguments(
            self.prefetch_files, self._credentials, self.prefetch_folders, remote=remote
        )
        features = {} if self.features is None else check_features(self.features)
        if not features and self.transform is None:
            raise ConfigurationError("There is nothing to prepare. Pass features, transform or both.")
        transform = Transform.from_arguments(self.transform, self.transform_kwargs)
        limit = 0 if is_unset(self.max_bad_rows) else self.max_bad_rows
        limit = as_int("max_bad_rows", limit, minimum=0, maximum=MOST_BAD_ROWS)
        compression = PrepareArguments.from_operator(self).compression
        max_drift = DriftLimits.from_argument(self.max_drift, columns_of(features))
        config = PrepareConfig(
            features,
            transform,
            compression,
            files,
            max_bad_rows=limit,
            max_drift=max_drift,
            secrets=SecretFinder(redact=redact_secrets),
        )
        return config.with_earlier(*earlier) if (earlier := self._earlier_features()) else config

    def _earlier_features(self) -> tuple[dict[str, Fitted], Profile | None] | None:
        from airflow_torch.inference.model_inputs import load_fitted_from

        given = self.fitted_from
        if is_unset(given):
            return None
        if not self.features:
            raise ConfigurationError("fitted_from keeps what features have learnt, and features is not set.")
        if isinstance(given, Asset) and (given := self._last_published(given)) is None:
            self.log.info("%s has no model yet, so the features are fitted afresh.", self.fitted_from.name)
            return None
        return load_fitted_from(given, self._locate)

    @contextmanager
    def _open_mapper(self, code: Path | None, workspace: Location, source: Location) -> Iterator[Mapper]:
        if is_unset(self.spark_conn_id):
            from airflow_torch.prepare.pool import LocalPool

            with closing(LocalPool(code, self._check_stop)) as pool:
                yield lambda task, chunks: self._report.counted(
                    task.stage, pool.map(task, chunks), len(chunks)
                )
            return
        self._active_hook = self._spark_hook()
        try:
            self._check_stop()
            self._report.begin_stage("Starting Spark")
            with self._active_hook.session(short_job=True) as session:
                # Only now: the hook has checked that pyspark can be imported.
                from airflow_torch.spark.nodes import check_nodes
                from airflow_torch.spark.parallel_map import map_on_spark
                from airflow_torch.spark.session import track_task_progress

                def on_spark(task: ChunkTask, chunks: list[Chunk]) -> Iterator[Any]:
                    self._report.begin_stage(task.stage)
                    size = max(_LEAST_SPARK_TASKS, -(-len(chunks) // _MOST_SPARK_JOBS))
                    for start in range(0, len(chunks), size):
                        yield from map_on_spark(session, task, chunks[start : start + size], code=code)

                check_nodes(session, workspace, [source])
                with track_task_progress(session, self._report.advance):
                    yield on_spark
        finally:
            self._active_hook = None
