"""A trained model and any Spark source in; a prediction for each row out."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset
from pydantic import Field

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.operators.source import SourceOperator
from airflow_torch.reports.source import PredictReport
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.validation import Arguments, ColumnNames, Size

if TYPE_CHECKING:
    from airflow.sdk import Context
    from pyspark.sql import SparkSession

    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.hooks.spark_torch import SparkTorchHook
    from airflow_torch.inference.config import ScoringConfig
    from airflow_torch.spark.predict.config import PredictConfig
    from airflow_torch.spark.predict.job import PredictJob
    from airflow_torch.spark.settings import SparkSettings
    from airflow_torch.storage.location import Location
    from airflow_torch.workspace.usage_marks import Usage


class PredictArguments(Arguments):
    keys: ColumnNames | None = None
    batch_size: int = Field(ge=1, le=10_000_000)
    gpus_per_node: int = Field(0, ge=0)
    min_gpu_memory: Size | None = None


class PredictOperator(SourceOperator):
    """Scores a source's rows, encoded with the features that were fitted for the model's training.

    It is `load_predictor`'s predictor, and runs the model's stored code for each of `build`, `predict` and
    `transform` that is not given. Plain files need no JVM, unless `spark_conn_id` or `refine` is set.
    The result holds `version`, `uri` (a folder of plain Parquet), `fingerprint`, `rows`, `reused`,
    `model_uri` and `destination` (the file there, or None).

    :param model: a training task's result, its `model_uri`, a Hugging Face folder of safetensors, or an
        `Asset` for its last published model
    :param build: a function from the fitted features to the `nn.Module` that the weights are loaded into;
        by default the one stored with the model
    :param build_kwargs: keyword arguments for `build`
    :param predict: a function from the model and a batch to a tensor, or to a dict of tensors by column name.
        By default it is the stored one; with none, the model gets the entries that its `forward` names, or
        else the whole batch. A 2-D tensor is stored with its padding; return a list of rows to drop it
    :param predict_kwargs: keyword arguments for `predict`
    :param transform: as PrepareOperator's, for a model that was prepared with one; by default the stored one.
        It must keep the rows and their order
    :param transform_kwargs: keyword arguments for `transform`, the same as in training
    :param prefetch_files: as PrepareOperator's
    :param prefetch_folders: as PrepareOperator's. The rows of a table, a query or a database count as remote
    :param keys: a column, or several, to store beside the predictions; by default all
    :param batch_size: the most rows that the model gets at once
    :param gpus_per_node: the GPUs to take on each executor, or on this host; each serves one task at a time
    :param min_gpu_memory: what each must have free, in bytes or like "20GiB"
    :param destination: a folder, as an absolute path or a URI, in which `predictions.parquet` is also
        written or replaced, in one step
    """

    template_fields: Sequence[str] = (
        *SourceOperator.template_fields,
        *("model", "build_kwargs", "predict_kwargs", "transform_kwargs", "prefetch_files"),
        *("prefetch_folders", "destination", *PredictArguments.model_fields),
    )
    ui_color = "#d0e3f7"
    _report: PredictReport

    def __init__(
        self,
        *,
        model: Any,
        build: Callable[..., Any] | None = None,
        build_kwargs: Mapping[str, Any] | None = None,
        predict: Callable[..., Any] | None = None,
        predict_kwargs: Mapping[str, Any] | None = None,
        transform: Callable[..., Any] | None = None,
        transform_kwargs: Mapping[str, Any] | None = None,
        prefetch_files: str | Sequence[str] | Mapping[str, str] | None = None,
        prefetch_folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        keys: str | Sequence[str] | None = None,
        batch_size: int | str = 1024,
        gpus_per_node: int | str | None = None,
        min_gpu_memory: int | str | None = None,
        destination: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.build = build
        self.build_kwargs = build_kwargs
        self.predict = predict
        self.predict_kwargs = predict_kwargs
        self.transform = transform
        self.transform_kwargs = transform_kwargs
        self.prefetch_files = prefetch_files
        self.prefetch_folders = prefetch_folders
        self.keys = keys
        self.batch_size = batch_size
        self.gpus_per_node = gpus_per_node
        self.min_gpu_memory = min_gpu_memory
        self.destination = destination
        self._writer: Usage | None = None

    def _new_report(self, try_number: int) -> PredictReport:
        return PredictReport(try_number)

    def _run(self, context: Context) -> dict[str, Any]:
        self._writer = self._new_usage(context)
        return super()._run(context)

    def _workspace(self) -> Location:
        from airflow_torch.datasets.export import check_outside_workspaces

        workspace = super()._workspace()
        if file := self._destination():
            check_outside_workspaces(file, workspace)
        return workspace

    def _spark_hook(self) -> SparkTorchHook:
        from airflow_torch.spark.settings import scoring_conf

        hook = super()._spark_hook()
        if gpus := PredictArguments.from_operator(self).gpus_per_node:
            hook.spark_conf = {**(self.spark_conf or {}), **scoring_conf(hook.settings(), gpus)}
        return hook

    def _user_functions(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("refine", "transform", "build", "predict")}
        return given if self.build else given | {"the model's stored code": True}

    def _build_dataset(
        self, hook: SparkTorchHook, config: PredictConfig, workspace: Location, key: str | None, reuse: bool
    ) -> tuple[Dataset, int]:
        wants_spark = not is_unset(self.spark_conn_id) or self.spark_conf
        built = None if wants_spark else self._build_without_spark(config, workspace, key)
        return built or super()._build_dataset(hook, config, workspace, key, reuse)

    def _build_without_spark(
        self, config: PredictConfig, workspace: Location, key: str | None
    ) -> tuple[Dataset, int] | None:
        from airflow_torch.spark.prerequisites import check_pyspark

        check_pyspark()  # its table of types is used, and a mismatch breaks the import
        from airflow_torch.datasets.commit import begin_dataset
        from airflow_torch.packaging.imports import importable
        from airflow_torch.prepare.pool import LocalPool
        from airflow_torch.spark.predict import without_spark
        from airflow_torch.spark.predict.shards import allocate_gpus

        if not without_spark.may_do_without_spark(config):
            return None
        self._report.begin_stage("Reading the source")
        with importable(config.code), closing(LocalPool(config.code, self._check_stop)) as pool:
            if not (files := without_spark.open_plain_files(config.source, pool)):
                return None
            self.log.info("These are plain files, so Spark is not started.")
            # In this order, the workers have stopped before a failed attempt's files are removed.
            with (
                allocate_gpus(config, self._holder, lambda: self._killed, on_this_host=True) as gpus,
                begin_dataset(workspace, key) as attempt,
                closing(pool),
            ):
                counted = partial(self._report.counted, "Scoring")
                written = without_spark.score_plain_files(config, files, attempt.folder, gpus, pool, counted)
                self._check_stop()
                return written.commit(attempt), written.rows_built

    @property
    def _holder(self) -> str:
        return f"{self.dag_id}.{self.task_id}"

    @contextmanager
    def _open_job(
        self, session: SparkSession, config: PredictConfig, settings: SparkSettings, workspace: Location
    ) -> Iterator[PredictJob]:
        from airflow_torch.spark.predict.job import check_predict_nodes, predict_job

        check_predict_nodes(session, config, workspace)
        self._report.begin_stage("Reading the source")
        with predict_job(
            session,
            config,
            user_conf_keys=settings.conf,
            holder=self._holder,
            should_stop=lambda: self._killed,
        ) as job:
            self._report.begin_stage("Scoring")
            yield job

    def _show_inputs(self, config: PredictConfig) -> None:
        from airflow_torch.inference.model_record import ModelRecord

        super()._show_inputs(config)
        model, provenance = config.scoring.model, {}
        with suppress(AirflowTorchError):  # with functions of its own, the task does without a record
            provenance = ModelRecord.read_beside(model).provenance
        self._report.show_model(
            str(model), self.model.name if isinstance(self.model, Asset) else None, provenance
        )
        self.log.info("The model is %s", model)

    def _log_result(self, result: Mapping[str, Any]) -> None:
        rows = sum(result["rows"].values())
        said = (
            "Nothing has changed, so these %s predictions are reused"
            if result["reused"]
            else "Wrote %s predictions"
        )
        # No full stop, which would be copied with the path.
        self.log.info(f"{said}: %s", f"{rows:,}", result["uri"])

    def _result(self, dataset: Dataset, *, reused: bool) -> dict[str, Any]:
        from airflow_torch.datasets.export import export
        from airflow_torch.spark.predict.config import predictions_uri

        if file := self._destination():
            self._check_stop()
            export(dataset, file, self._writer or self._new_usage({}))
            self.log.info("The predictions are in %s too.", file)
            self._report.show_destination(file.uri)
        return super()._result(dataset, reused=reused) | {
            "uri": predictions_uri(dataset),
            "model_uri": dataset.manifest.details["model"],
            "destination": file and file.uri,
        }

    def _config(self) -> PredictConfig:
        from airflow_torch.hooks.sources import has_splits
        from airflow_torch.inference.config import load_checked_inputs
        from airflow_torch.spark.predict.config import PredictConfig, check_destination, model_files

        if has_splits(self.source):
            raise ConfigurationError(
                "source must be a path, a result or a list of them: there are no splits."
            )
        arguments, source_fields = PredictArguments.from_operator(self), self._source_fields()
        scoring = self._scoring_config(arguments.batch_size, remote=source_fields["source"].is_remote)
        files = model_files(scoring.model)  # before any of them is read
        scoring = scoring.with_stored_code()
        config = PredictConfig(
            scoring=scoring,
            model_files=files,
            inputs=load_checked_inputs(scoring),
            keys=arguments.keys and tuple(dict.fromkeys(arguments.keys)),
            gpus_per_node=arguments.gpus_per_node,
            min_gpu_memory=arguments.min_gpu_memory,
            **source_fields,
        )
        if file := self._destination():
            check_destination(file, config, self._writer or self._new_usage({}))
        return config

    def _scoring_config(self, batch_size: int, *, remote: bool) -> ScoringConfig:
        from airflow_torch.inference.config import ROLES, ScoringConfig
        from airflow_torch.prepare.files import FileColumns
        from airflow_torch.workspace.model_files import find_model

        return ScoringConfig.from_arguments(
            find_model("model", self._model_reference(), self._locate),
            {name: getattr(self, name) for role in ROLES for name in (role, f"{role}_kwargs")},
            files=FileColumns.from_arguments(
                self.prefetch_files, self._credentials, self.prefetch_folders, remote=remote
            ),
            batch_size=batch_size,
        )

    def _note_lineage(self, result: Mapping[str, Any]) -> None:
        super()._note_lineage(result)
        self._lineage.inputs.append(self.model)
        self._lineage.copy = result.get("destination")

    def _model_reference(self) -> Any:
        if not isinstance(self.model, Asset):
            return self.model
        if (result := self._last_published(self.model, is_required=True)) is None:
            raise ConfigurationError(
                f"The asset {self.model.name!r} has no model for this DAG run: none of the run's date or "
                "earlier had been published when the run first asked. Publish one, and then trigger a new "
                "run. For a model that this run trains, pass that task's output."
            )
        return result

    def _destination(self) -> Location | None:
        from airflow_torch.spark.predict.config import destination_file

        return destination_file(self.destination, self._locate)
