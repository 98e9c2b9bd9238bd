"""Compares a model with the last one that was published to its asset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import suggest

_FIRST_PAGE = 100


@dataclass(frozen=True)
class PublishRule:
    metric: str
    higher_is_better: bool
    margin: float

    def score(self, model: Any) -> float | None:
        """Of a training task's result. None if it is not finite."""
        if not isinstance(model, Mapping) or not {"metrics", "uri", "model_uri"} <= model.keys():
            raise ConfigurationError(f"model must be a training task's output, not {model!r}.")
        metrics = model["metrics"]
        if self.metric not in metrics:
            known = suggest(self.metric, metrics) if metrics else "It logged none: call run.log."
            raise ConfigurationError(f"The run logged no metric {self.metric!r}. {known}")
        return self._find_score(model)

    def last_score(self, read_events: Callable[[int | None], list[Mapping[str, Any]]]) -> float | None:
        """`read_events` gives what the asset's events carry, the newest first: that many, or all."""
        for most in (_FIRST_PAGE, None):
            results = read_events(most)
            # An event that someone made by hand may have no metrics.
            scores = [score for score in map(self._find_score, results) if score is not None]
            if scores or len(results) < _FIRST_PAGE:
                break
        return scores[0] if scores else None

    def reason_to_skip(self, score: float, last: float | None) -> str | None:
        if last is not None and (score - last if self.higher_is_better else last - score) <= self.margin:
            by = f" by over {self.margin:g}" if self.margin else ""
            return f"{self.metric} {score:g} does not beat {last:g}{by}."
        return None

    def _find_score(self, result: Mapping[str, Any]) -> float | None:
        metrics = result.get("metrics")
        value = metrics.get(self.metric) if isinstance(metrics, Mapping) else None
        return value if isinstance(value, int | float) else None
