"""Decides what a row looks like: encodes a dataset as numbers, ready for the loader."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset

from airflow_torch.errors import ConfigurationError
from airflow_torch.features import Feature
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.reports.dataset import DatasetReport
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.functions import may_reuse

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.hooks.spark_torch import SparkTorchHook
    from airflow_torch.prepare.chunks import Chunk
    from airflow_torch.prepare.encoding.fitted import Fitted
    from airflow_torch.prepare.job import Mapper
    from airflow_torch.prepare.tasks import Task
    from airflow_torch.storage.location import Location


class PrepareOperator(WorkspaceOperator):
    """Encodes every split of a dataset, with features fitted on `train` alone. The rows keep their order.

    The work runs on Spark if `spark_conn_id` is set, and else on this machine's cores, with no JVM.
    The result holds `version`, `uri`, `fingerprint`, `rows` and `reused`.

    :param dataset: an operator's result, its `uri`, or a path to plain Parquet
    :param features: what to store, by name, such as `{"x": features.Numeric(["age"])}`
    :param fitted_from: a training result, its `model_uri`, a prepared dataset, or an `Asset` for the last
        of these that it carried. Its scales and ids are kept, and new values and classes are appended.
        None, or an asset that has carried none yet, fits afresh.
    :param transform: a function from a `pyarrow.RecordBatch` to a dict of arrays, which may drop or add
        rows. With `features` too, it runs first, and the features read its output.
    :param transform_kwargs: keyword arguments for `transform`; these may be templates
    :param prefetch_files: a column of paths or URIs, or a list of such columns. `transform` and `features`
        find the files' bytes in their place. `{"image": "image_uri"}` adds a column and keeps the URIs.
    :param prefetch_folders: a folder, or several, that hold all the local files that rows may name.
        Without it, the rows of a remote dataset may name none.
    :param compression: "auto" is zstd on a remote workspace where that saves a quarter, and else no codec;
        or "lz4", "zstd" or "none". All but "none" also store integers in the narrowest type that holds them.
    :param reuse: by default a dataset is reused if nothing has changed and there is no `transform`. True
        says that `transform` depends only on its arguments and code. False always builds again.
    """

    template_fields: Sequence[str] = (
        *WorkspaceOperator.template_fields,
        "dataset",
        "features",
        "fitted_from",
        "transform_kwargs",
        "prefetch_files",
        "prefetch_folders",
        "compression",
        "reuse",
    )
    _report: DatasetReport

    def __init__(
        self,
        *,
        dataset: Any,
        features: Mapping[str, Feature] | None = None,
        fitted_from: Any = None,
        transform: Callable[..., Any] | None = None,
        transform_kwargs: Mapping[str, Any] | None = None,
        prefetch_files: str | Sequence[str] | Mapping[str, str] | None = None,
        prefetch_folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        compression: str | None = "auto",
        reuse: bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dataset = dataset
        self.features = features
        self.fitted_from = fitted_from
        self.transform = transform
        self.transform_kwargs = transform_kwargs
        self.prefetch_files = prefetch_files
        self.prefetch_folders = prefetch_folders
        self.compression = compression
        self.reuse = reuse
        self._spark: SparkTorchHook | None = None

    def on_kill(self) -> None:
        super().on_kill()
        if self._spark is not None:
            self._spark.cancel()

    def _new_report(self, try_number: int) -> DatasetReport:
        return DatasetReport(try_number)

    def _run(self, context: Context) -> dict[str, Any]:
        from airflow_torch.storage.disk_full import naming_full_disk

        with naming_full_disk():
            return self._reuse_or_build()

    def _reuse_or_build(self) -> dict[str, Any]:
        from airflow_torch.datasets.commit import clear_leftovers, dataset_result, find_reusable, new_attempt
        from airflow_torch.packaging.imports import importable
        from airflow_torch.prepare.config import PrepareConfig
        from airflow_torch.prepare.file_access import has_remote_rows
        from airflow_torch.prepare.files import Files
        from airflow_torch.prepare.job import check_input, prepare

        workspace, source = self._workspace(), self._open_dataset(self.dataset)
        remote = has_remote_rows(source)
        files = Files.checked(self.prefetch_files, self._credentials, self.prefetch_folders, remote=remote)
        recipe = PrepareConfig.checked(
            self.features, self.transform, self.transform_kwargs, self.compression, files
        )
        if earlier := self._earlier_features():
            recipe = recipe.keeping(earlier)
        reuse, code = may_reuse(self.reuse, transform=self.transform), self._code_folder()
        clear_leftovers(workspace)
        check_input(source, recipe)
        with importable(code):
            # What nobody vouched for is stored under no key. False replaces what is stored, unless that
            # would take a look at every file.
            is_keyed = reuse or not (files or is_unset(self.reuse))
            key = recipe.reuse_key(source, code, self._check_stop) if is_keyed else None
            if reuse and key and (found := find_reusable(workspace, key)):
                self.log.info("Nothing has changed, so %s is reused.", found.uri)
                self._report.show(found)
                return dataset_result(found, reused=True)
            # In this order, the tasks have stopped before a failed attempt's files are removed.
            with (
                new_attempt(workspace, key) as attempt,
                self._mapper(code, workspace, source.folder) as mapper,
            ):
                prepared = prepare(source, recipe, attempt, mapper, self._check_stop)
        self.log.info("Wrote %s, with the rows %s.", prepared.uri, prepared.rows)
        self._report.show(prepared)
        return dataset_result(prepared, reused=False)

    def _earlier_features(self) -> dict[str, Fitted]:
        from airflow_torch.datasets.manifest import MANIFEST_NAME, Manifest
        from airflow_torch.hooks.published import last_published
        from airflow_torch.inference.model_inputs import trained_features
        from airflow_torch.prepare.encoding.fitted import load_features

        given = self.fitted_from
        if is_unset(given):
            return {}
        if not self.features:
            raise ConfigurationError("fitted_from keeps what features have learnt, and features is not set.")
        if isinstance(given, Asset) and (given := last_published(given)) is None:
            self.log.info("%s has no model yet, so the features are fitted afresh.", self.fitted_from.name)
            return {}
        uri = given.get("model_uri", given.get("uri")) if isinstance(given, Mapping) else given
        place, features = self._locate(uri) if isinstance(uri, str | os.PathLike) else None, {}
        if place and place.exists() and not place.is_folder():
            features = trained_features(place)
        elif place and (place / MANIFEST_NAME).exists():
            features = load_features(Manifest.read(place).features)
        if not features:
            raise ConfigurationError(
                f"fitted_from finds no fitted features in {str(place or given)!r:.300}. Pass a training's "
                "result or model_uri, or a dataset that was prepared with features; or None, to fit afresh."
            )
        self.log.info("Keeping the scales and ids of %s.", place)
        return features

    @contextmanager
    def _mapper(self, code: Path | None, workspace: Location, source: Location) -> Iterator[Mapper]:
        if is_unset(self.spark_conn_id):
            from airflow_torch.prepare.pool import LocalPool

            with closing(LocalPool(code, self._check_stop)) as pool:
                yield lambda task, runs: self._report.counted(task.stage, pool.map(task, runs), len(runs))
            return
        self._spark = self._hook()
        try:
            self._check_stop()
            self._report.begin_stage("Starting Spark")
            with self._spark.session(short_job=True) as session:
                # Only now: the hook has checked that pyspark can be imported.
                from airflow_torch.spark.mapping import map_on_spark
                from airflow_torch.spark.nodes import check_nodes
                from airflow_torch.spark.progress import following_tasks

                def on_spark(task: Task, runs: list[Chunk]) -> list[Any]:
                    self._report.begin_stage(task.stage)
                    return map_on_spark(session, task, runs, code=code)

                check_nodes(session, workspace, [source])
                with following_tasks(session, self._report.advance):
                    yield on_spark
        finally:
            self._spark = None
