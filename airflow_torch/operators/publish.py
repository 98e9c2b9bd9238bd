"""PublishOperator: announces a model, but only if it beats the asset's current one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import Asset
from pydantic import Field

from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError
from airflow_torch.hooks.compatibility import AirflowSkipException
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.reports.contest import ContestReport
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.functions import check_kwargs
from airflow_torch.settings.validation import Arguments

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.hooks.judging import Judge
    from airflow_torch.inference.head_to_head import HeadToHead


class PublishArguments(Arguments):
    mode: Literal["min", "max"]
    margin: float = Field(ge=0)
    floor: float | None = None
    force: bool = False


class ContestArguments(Arguments):
    split: str = "valid"
    batch_size: int = Field(ge=1, le=10_000_000)
    gpu: bool = False


class PublishOperator(WorkspaceOperator):
    """Sends a training result out as an event of the asset in `outlets`, if it beats that asset's model.

    Otherwise the task is skipped, so the asset keeps its model and nothing downstream runs. Tasks that
    publish to one asset wait for each other in their `workspace`, which by default is the model's.
    The result is the training's, with `contest` added. A task that skips has only the XCom `contest`.

    :param model: a training task's result
    :param mode: "min" if lower is better, "max" if higher is
    :param score: a function from a model and a batch to that batch's mean. Both models are scored with it
        on the same rows, in this task, each with its own fitted features
    :param score_kwargs: keyword arguments for `score`
    :param dataset: the rows for `score`, as PrepareOperator takes them. A prepared dataset stands for the
        rows that it was made from
    :param split: the split of `dataset` to score on
    :param build: as PredictOperator's, called with each model's fitted features; by default its stored one
    :param build_kwargs: keyword arguments for `build`
    :param transform: as PrepareOperator's, or a list of them. Each model takes the one of the name that it
        was prepared with; by default its stored one
    :param transform_kwargs: keyword arguments for `transform`, the same as in training
    :param prefetch_files: as PrepareOperator's
    :param prefetch_folders: as PrepareOperator's
    :param batch_size: the most rows that `score` gets at once
    :param gpu: score on one of this host's GPUs
    :param metric: without `score`, the name of a metric that the run logged or wrote to `metrics.json`. Its
        last value is compared with that of the last event that has it. With `score`, a name for its figure
    :param margin: by how much the new value must be better
    :param floor: a value that any model must reach, the first one too; with "min", the highest allowed
    :param force: publish regardless of the scores, the floor and the date
    :param mlflow_conn_id: the connection of an MLflow server, for `mlflow_model`
    :param mlflow_model: also register a published model there, as a version of this name. The result then
        has `mlflow`
    :param mlflow_alias: an alias to move to that version, such as "champion"
    """

    template_fields: Sequence[str] = (
        *WorkspaceOperator.template_fields,
        *("model", "metric", "dataset", "score_kwargs", "build_kwargs", "transform_kwargs"),
        *("prefetch_files", "prefetch_folders", *PublishArguments.model_fields),
        *(*ContestArguments.model_fields, "mlflow_conn_id", "mlflow_model", "mlflow_alias"),
    )
    ui_color = "#d9ead3"
    _report: ContestReport

    def __init__(
        self,
        *,
        model: Any,
        mode: str,
        score: Callable[..., Any] | None = None,
        score_kwargs: Mapping[str, Any] | None = None,
        dataset: Any = None,
        split: str = "valid",
        build: Callable[..., Any] | None = None,
        build_kwargs: Mapping[str, Any] | None = None,
        transform: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        transform_kwargs: Mapping[str, Any] | None = None,
        prefetch_files: str | Sequence[str] | Mapping[str, str] | None = None,
        prefetch_folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        batch_size: int | str = 1024,
        gpu: bool | str = False,
        metric: str | None = None,
        margin: float | str = 0,
        floor: float | str | None = None,
        force: bool | str = False,
        mlflow_conn_id: str | None = None,
        mlflow_model: str | None = None,
        mlflow_alias: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.mode = mode
        self.score = score
        self.score_kwargs = score_kwargs
        self.dataset = dataset
        self.split = split
        self.build = build
        self.build_kwargs = build_kwargs
        self.transform = transform
        self.transform_kwargs = transform_kwargs
        self.prefetch_files = prefetch_files
        self.prefetch_folders = prefetch_folders
        self.batch_size = batch_size
        self.gpu = gpu
        self.metric = metric
        self.margin = margin
        self.floor = floor
        self.force = force
        self.mlflow_conn_id = mlflow_conn_id
        self.mlflow_model = mlflow_model
        self.mlflow_alias = mlflow_alias
        self._current_date: datetime | None = None
        if len(self.outlets) != 1 or not isinstance(self.outlets[0], Asset):
            raise ConfigurationError('PublishOperator needs one asset, as in outlets=[Asset("my-model")].')
        # The DAG's default may be meant for its other tasks.
        has_dataset = dataset is not None and dataset is not (kwargs.get("default_args") or {}).get("dataset")
        if score is None and (metric is None or has_dataset):
            raise ConfigurationError(
                "PublishOperator needs score and dataset, to score both models on the same rows; or metric "
                "alone, to compare the values that their trainings logged."
            )
        if score is not None and dataset is None:
            raise ConfigurationError("score needs dataset: the rows on which both models are scored.")

    def _new_report(self, try_number: int) -> ContestReport:
        return ContestReport(try_number)

    def _run(self, context: Context) -> dict[str, Any]:
        from airflow_torch.hooks.assets import RunDates, has_model, last_event
        from airflow_torch.workspace.runs import mark_published

        if not isinstance(self.model, Mapping) or not {"metrics", "uri", "model_uri"} <= self.model.keys():
            raise ConfigurationError(f"model must be a training task's output, not {self.model!r}.")
        self._report.asset, self._report.training_uri = self.outlets[0].name, self.model["uri"]
        judge, register = self._judge(), self._mlflow_registration(context)
        with self._lock_asset(context):
            current = last_event(self.outlets[0], has_model)
            self._current_date = current and current.as_of
            self._report.contest = contest = judge.verdict(self.model, current, RunDates.of(context))
            if not contest["published"]:
                self.log.info("Not published: %s", contest["reason"])  # Airflow's own line may not say why
                if self.do_xcom_push and (push := getattr(context.get("ti"), "xcom_push", None)):
                    push("contest", contest)
                raise AirflowSkipException(contest["reason"])
            if not self._locate(self.model["model_uri"] or self.model["output_uri"]).exists():
                raise DataError(f"The model of the run {self.model['uri']} is not there. Train it again.")
            registered = register()
            mark_published(self._locate(self.model["uri"]))
        if contest["reason"]:
            self.log.warning("Published by force. Otherwise it would not be: %s", contest["reason"])
        else:
            last = contest["current_score"]
            against = "there is no score to beat" if last is None else f"the last model had {last:g}"
            self.log.info("Published with %s %g; %s.", contest["metric"], contest["score"], against)
        return {**self.model, "contest": contest, **registered}

    def _mlflow_registration(self, context: Context) -> Callable[[], dict[str, Any]]:
        """`mlflow_conn_id` alone asks for none: the DAG's default may be meant for its trainings."""
        if is_unset(self.mlflow_model) and is_unset(self.mlflow_alias):
            return dict
        from airflow_torch.hooks.mlflow_registry import Registration

        one = Registration(
            self.mlflow_conn_id, self.mlflow_model, self.mlflow_alias, self.model, self._locate
        )
        return lambda: {"mlflow": one.register(context["ti"], self.log, self._check_stop)}

    def _judge(self) -> Judge:
        from airflow_torch.hooks.judging import Judge
        from airflow_torch.workspace.publish import PublishRule

        arguments = PublishArguments.from_operator(self)
        metric = getattr(self.score, "__name__", "score") if is_unset(self.metric) else str(self.metric)
        rule = PublishRule(metric, arguments.mode == "max", arguments.margin, arguments.floor)
        scoring = None if self.score is None else self._open_scoring
        return Judge(self.outlets[0], rule, arguments.force, self._locate, scoring)

    @contextmanager
    def _open_scoring(self) -> Iterator[HeadToHead]:
        from airflow_torch.inference.config import check_build
        from airflow_torch.inference.contest import Contest, scoring_device
        from airflow_torch.inference.head_to_head import HeadToHead, open_raw_rows
        from airflow_torch.packaging.imports import importable
        from airflow_torch.prepare.file_access import has_remote_rows
        from airflow_torch.prepare.files import FileColumns

        arguments = ContestArguments.from_operator(self)
        rows = open_raw_rows(self.dataset, self._open_dataset)
        kwargs = check_kwargs("score", self.score, self.score_kwargs, "of a batch", "the model", "a batch")
        assert self.score is not None
        transforms: Any = self.transform if isinstance(self.transform, list | tuple) else [self.transform]
        with (
            importable(self._code_folder()),
            scoring_device(arguments.gpu, f"{self.dag_id}.{self.task_id}", lambda: self._killed) as device,
        ):
            yield HeadToHead(
                Contest(rows, arguments.split, self.score, kwargs, device, self._check_stop),
                self._locate,
                *check_build(self.build, self.build_kwargs),
                transforms=[one for one in transforms if one is not None],
                transform_kwargs=self.transform_kwargs,
                files=FileColumns.from_arguments(
                    self.prefetch_files,
                    self._credentials,
                    self.prefetch_folders,
                    remote=has_remote_rows(rows),
                ),
                batch_size=arguments.batch_size,
            )

    def _note_lineage(self, result: Mapping[str, Any]) -> None:
        self._lineage.inputs.append(self.model)  # its only output is the asset

    def _event_date(self, context: Context) -> datetime:
        """The model takes the current one's place, so it may not be dated before that."""
        own = super()._event_date(context)
        return max(own, self._current_date or own)

    def _lock_asset(self, context: Context) -> AbstractContextManager[None]:
        """From here until Airflow has recorded this task's event, no other task compares."""
        from airflow_torch.hooks.task_state import claimant_of, is_running_in
        from airflow_torch.workspace.publish import lock_asset
        from airflow_torch.workspace.usage import find_enclosing_workspace

        workspace = None
        if is_unset(self.workspace):
            workspace = find_enclosing_workspace(self._locate(self.model["uri"]))
        me, asset = claimant_of(context), self.outlets[0].name
        return lock_asset(workspace or self._workspace(), asset, me, is_running_in(context), self._check_stop)

    def _stop_error(self) -> AirflowTorchError:
        return AirflowTorchError("The task was stopped, so the model is not published.")
