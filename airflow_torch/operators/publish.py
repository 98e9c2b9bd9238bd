"""PublishOperator: announces a model, but only if it beats the asset's current one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import Asset
from pydantic import Field

from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError
from airflow_torch.hooks.compatibility import AirflowSkipException
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.reports.contest import ContestReport
from airflow_torch.settings.arguments import is_unset, suggest
from airflow_torch.settings.functions import check_kwargs
from airflow_torch.settings.validation import Arguments

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.hooks.assets import Event
    from airflow_torch.inference.contest import Contestant
    from airflow_torch.workspace.publish import PublishRule

_FORCE = "To replace it without a contest, run once with force=True."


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
        from airflow_torch.workspace.publish import PublishRule
        from airflow_torch.workspace.runs import mark_published

        if not isinstance(self.model, Mapping) or not {"metrics", "uri", "model_uri"} <= self.model.keys():
            raise ConfigurationError(f"model must be a training task's output, not {self.model!r}.")
        self._report.asset, self._report.training_uri = self.outlets[0].name, self.model["uri"]
        arguments = PublishArguments.from_operator(self)
        metric = getattr(self.score, "__name__", "score") if is_unset(self.metric) else str(self.metric)
        rule = PublishRule(metric, arguments.mode == "max", arguments.margin, arguments.floor)
        register = self._mlflow_registration(context)
        with self._lock_asset(context):
            self._report.contest = contest = self._judge(rule, arguments, context)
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
            self.log.info("Published with %s %g; %s.", metric, contest["score"], against)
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

    def _judge(self, rule: PublishRule, arguments: PublishArguments, context: Context) -> dict[str, Any]:
        """Against the asset's model of this moment, which may be newer than the run's `start_from`."""
        from airflow_torch.hooks.assets import RunDates, has_model, last_event

        asset, dates = self.outlets[0], RunDates.of(context)
        current = last_event(asset, has_model)
        self._current_date = current and current.as_of
        contest = {
            "metric": rule.metric,
            **arguments.model_dump(),
            "model_uri": self.model["model_uri"],
            "current_model_uri": current and current.extra["model_uri"],
            **dict.fromkeys(("score", "current_score", "dataset", "split", "rows", "reason")),
        }
        if current and dates.is_behind(current):
            contest["reason"] = (
                f"this DAG run is for {dates.as_of:%F %T %Z}, and {asset.name} has a model of a later date, "
                f"{current.as_of:%F %T %Z}."
            )
        else:
            contest |= self._score_both(current, rule, arguments.force) if self.score else self._logged(rule)
            reason = rule.reason_to_skip(contest["score"], contest["current_score"])
            contest["reason"] = reason or contest["reason"]
        return contest | {"published": arguments.force or not contest["reason"]}

    def _note_lineage(self, result: Mapping[str, Any]) -> None:
        self._lineage.inputs.append(self.model)  # its only output is the asset

    def _event_date(self, context: Context) -> datetime:
        """The model takes the current one's place, so it may not be dated before that."""
        own = super()._event_date(context)
        return max(own, self._current_date or own)

    def _logged(self, rule: PublishRule) -> dict[str, Any]:
        from airflow_torch.hooks.assets import last_event
        from airflow_torch.metrics.metrics_file import METRICS_NAME, check_metric

        if rule.metric not in (metrics := self.model["metrics"]):
            if output := self.model.get("output_uri"):
                check_metric(self._locate(output), rule.metric)
            none = f"It logged none: call run.log, or write {METRICS_NAME} in the output folder."
            known = suggest(rule.metric, metrics) if metrics else none
            raise ConfigurationError(f"The run logged no metric {rule.metric!r}. {known}")
        last = last_event(self.outlets[0], lambda event: rule.logged_score(event.extra) is not None)
        return {
            "score": rule.logged_score(self.model),
            "current_score": last and rule.logged_score(last.extra),
            "current_model_uri": last and last.extra.get("model_uri"),
        }

    def _score_both(self, current: Event | None, rule: PublishRule, is_forced: bool) -> dict[str, Any]:
        from airflow_torch.inference.contest import Contest, scoring_device
        from airflow_torch.packaging.imports import importable

        arguments, rows = ContestArguments.from_operator(self), self._open_rows()
        kwargs = check_kwargs("score", self.score, self.score_kwargs, "of a batch", "the model", "a batch")
        assert self.score is not None
        with (
            importable(self._code_folder()),
            scoring_device(arguments.gpu, f"{self.dag_id}.{self.task_id}", lambda: self._killed) as device,
        ):
            self.log.info("Scoring on the split %r of %s", arguments.split, rows.uri)
            contest = Contest(rows, arguments.split, self.score, kwargs, device, self._check_stop)
            new, old, trouble = self._contestant(self.model, rows), None, None
            try:
                rival = current and self._contestant(current.extra, rows)
                old = rival and contest.score(rival, new)
            except AirflowTorchError as error:
                rival, trouble = None, error
            score = contest.score(new, rival)  # if this fails too, the fault is not the current model's
        if old and old.rows != score.rows:
            counts = f"{old.rows:,} rows, and the new one's {score.rows:,}"
            old, trouble = None, ConfigurationError(f"Its transform gives {counts}.")
        reason = trouble and f"{self.outlets[0].name}'s current model cannot be scored."
        if trouble and not is_forced:
            kind = ConfigurationError if isinstance(trouble, ConfigurationError) else AirflowTorchError
            raise kind(f"{reason} {_FORCE} {trouble}")
        if trouble:
            self.log.warning("%s %s", reason, trouble)
        self.log.info(
            "%s on %s rows: the new model has %s, and %s.",
            *(rule.metric, f"{score.rows:,}", _figure(score.value)),
            f"the current one {_figure(old.value)}" if old else "there is none to compare it with",
        )
        return {
            "score": score.value,
            "current_score": old and old.value,
            "dataset": rows.uri,
            "split": arguments.split,
            "rows": score.rows,
            "reason": reason,
        }

    def _open_rows(self) -> Dataset:
        """A prepared dataset holds one model's encoding, so the contest goes back to its input."""
        dataset = self._open_dataset(self.dataset)
        if not (source := dataset.manifest.details.get("input")):
            return dataset
        try:
            return self._open_dataset(source)
        except (ConfigurationError, DataError) as error:
            raise ConfigurationError(
                f"dataset was prepared from {source}, which cannot be opened. Pass what prepare gets. {error}"
            ) from None

    def _contestant(self, result: Mapping[str, Any], rows: Dataset) -> Contestant:
        from airflow_torch.inference.config import ScoringConfig, check_build
        from airflow_torch.inference.contest import Contestant
        from airflow_torch.prepare.file_access import has_remote_rows
        from airflow_torch.prepare.files import FileColumns
        from airflow_torch.workspace.model_files import find_model

        config = ScoringConfig(
            find_model("model", result, self._locate),
            *check_build(self.build, self.build_kwargs),
            files=FileColumns.from_arguments(
                self.prefetch_files, self._credentials, self.prefetch_folders, remote=has_remote_rows(rows)
            ),
            batch_size=ContestArguments.from_operator(self).batch_size,
        )
        transforms = self.transform if isinstance(self.transform, list | tuple) else [self.transform]
        return Contestant.of(config, [one for one in transforms if one is not None], self.transform_kwargs)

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


def _figure(score: float | None) -> str:
    return "no finite value" if score is None else f"{score:g}"
