"""Decides whether a model beats an asset's current one, and lets one task at a time do so."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.claims import Claim, Claimant
from airflow_torch.workspace.layout import PUBLISH_LOCKS


@dataclass(frozen=True)
class PublishRule:
    metric: str
    higher_is_better: bool
    margin: float
    floor: float | None

    def logged_score(self, result: Mapping[str, Any]) -> float | None:
        """None if it is not finite. An event that someone made by hand may have no metrics."""
        metrics = result.get("metrics")
        value = metrics.get(self.metric) if isinstance(metrics, Mapping) else None
        return value if isinstance(value, int | float) else None

    def reason_to_skip(self, score: float | None, current: float | None) -> str | None:
        sign = 1 if self.higher_is_better else -1
        if score is None:
            return f"{self.metric} is not finite."
        if self.floor is not None and sign * (score - self.floor) < 0:
            return f"{self.metric} {score:g} does not reach the floor of {self.floor:g}."
        if current is not None and sign * (score - current) <= self.margin:
            by = f" by over {self.margin:g}" if self.margin else ""
            return f"{self.metric} {score:g} does not beat {current:g}{by}."
        return None


@contextmanager
def lock_asset(
    workspace: Location,
    asset: str,
    me: Claimant,
    is_running: Callable[[Claimant], bool],
    check_stop: Callable[[], None],
) -> Iterator[None]:
    """Unless the block raises, the claim stays: Airflow records the event only with the task's success."""
    claim = Claim(workspace / PUBLISH_LOCKS / digest(asset), me, is_running)
    try:
        claim.acquire(check_stop, "publishes to the same asset")
        yield
    except Exception:
        claim.withdraw()
        raise
