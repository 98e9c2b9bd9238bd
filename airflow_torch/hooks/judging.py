"""Judges a model against its asset's model of this moment, which may be newer than the run's `start_from`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.hooks.assets import Event, RunDates, last_event
from airflow_torch.metrics.metrics_file import METRICS_NAME, check_metric
from airflow_torch.settings.arguments import suggest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.publish import PublishRule

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from airflow_torch.inference.head_to_head import HeadToHead

log = logging.getLogger(__name__)

_FORCE = "To replace it without a contest, run once with force=True."


@dataclass(frozen=True)
class Judge:
    asset: Asset
    rule: PublishRule
    is_forced: bool
    locate: Callable[[str], Location]
    # None compares the values that the trainings logged.
    open_scoring: Callable[[], AbstractContextManager[HeadToHead]] | None

    def verdict(self, model: Mapping[str, Any], current: Event | None, dates: RunDates) -> dict[str, Any]:
        """The result's `contest`."""
        rule = self.rule
        contest = {
            "metric": rule.metric,
            "mode": "max" if rule.higher_is_better else "min",
            "margin": rule.margin,
            "floor": rule.floor,
            "force": self.is_forced,
            "model_uri": model["model_uri"],
            "current_model_uri": current and current.extra["model_uri"],
            **dict.fromkeys(("score", "current_score", "dataset", "split", "rows", "reason")),
        }
        if current and dates.is_behind(current):
            contest["reason"] = (
                f"this DAG run is for {dates.as_of:%F %T %Z}, and {self.asset.name} has a model of a later "
                f"date, {current.as_of:%F %T %Z}."
            )
        else:
            contest |= self._scored(model, current) if self.open_scoring else self._logged(model)
            reason = rule.reason_to_skip(contest["score"], contest["current_score"])
            contest["reason"] = reason or contest["reason"]
        return contest | {"published": self.is_forced or not contest["reason"]}

    def _logged(self, model: Mapping[str, Any]) -> dict[str, Any]:
        rule = self.rule
        if rule.metric not in (metrics := model["metrics"]):
            if output := model.get("output_uri"):
                check_metric(self.locate(output), rule.metric)
            none = f"It logged none: call run.log, or write {METRICS_NAME} in the output folder."
            known = suggest(rule.metric, metrics) if metrics else none
            raise ConfigurationError(f"The run logged no metric {rule.metric!r}. {known}")
        last = last_event(self.asset, lambda event: rule.logged_score(event.extra) is not None)
        return {
            "score": rule.logged_score(model),
            "current_score": last and rule.logged_score(last.extra),
            "current_model_uri": last and last.extra.get("model_uri"),
        }

    def _scored(self, model: Mapping[str, Any], current: Event | None) -> dict[str, Any]:
        assert self.open_scoring is not None
        with self.open_scoring() as scoring:
            rows, split = scoring.contest.dataset, scoring.contest.split
            log.info("Scoring on the split %r of %s", split, rows.uri)
            scores = scoring.score(model, current.extra if current else None)
        trouble = scores.trouble
        reason = trouble and f"{self.asset.name}'s current model cannot be scored."
        if trouble and not self.is_forced:
            kind = ConfigurationError if isinstance(trouble, ConfigurationError) else AirflowTorchError
            raise kind(f"{reason} {_FORCE} {trouble}")
        if trouble:
            log.warning("%s %s", reason, trouble)
        log.info("%s %s.", self.rule.metric, str(scores))
        return {
            "score": scores.new.value,
            "current_score": scores.current and scores.current.value,
            "dataset": rows.uri,
            "split": split,
            "rows": scores.new.rows,
            "reason": reason,
        }
