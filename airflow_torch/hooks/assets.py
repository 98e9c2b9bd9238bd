"""Attaches a task's result to its asset events, and reads results back from them.

Each event is dated `as_of` the DAG run that sent it, which tells a backfill what lies in its future.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from airflow.sdk import Asset

from airflow_torch.hooks.internals import AssetRef, asset_events

AS_OF = "as_of"
_FIRST_PAGE = 100


class Event(NamedTuple):
    extra: Mapping[str, Any]
    timestamp: datetime

    @property
    def as_of(self) -> datetime:
        """One that is not dated has seen nothing later than itself."""
        with suppress(KeyError, TypeError, ValueError):
            stated = datetime.fromisoformat(self.extra[AS_OF])
            return stated if stated.tzinfo else stated.replace(tzinfo=UTC)
        return self.timestamp


class RunDates(NamedTuple):
    """Where a DAG run stands in time."""

    as_of: datetime  # the date that it is for. No clear changes it
    started: datetime  # or was last cleared
    is_by_timetable: bool

    @classmethod
    def of(cls, context: Mapping[str, Any]) -> "RunDates":
        if (run := context.get("dag_run")) is None:
            return cls(now := datetime.now(UTC), now, False)
        # A manual run's data interval may be that of the day on which it was triggered.
        is_by_timetable = run.run_type in ("scheduled", "backfill")
        as_of = (run.data_interval_end if is_by_timetable else run.logical_date) or run.run_after
        return cls(as_of, run.start_date or datetime.now(UTC), is_by_timetable)

    def is_behind(self, event: Event) -> bool:
        """Whether this run works on that event's past. Runs that merely overlap do not."""
        known_since = event.as_of if self.is_by_timetable else event.timestamp
        return AS_OF in event.extra and self.as_of < event.as_of and known_since < self.started


def attach_result(
    result: Mapping[str, Any], outlets: Iterable[Any], context: Mapping[str, Any], as_of: datetime
) -> None:
    """An alias is left alone: only the user's own callback knows which assets it stands for."""
    for outlet in outlets if "outlet_events" in context else ():
        if isinstance(outlet, Asset | AssetRef):
            event = context["outlet_events"][outlet]
            event.extra = {**result, AS_OF: as_of.isoformat(), **event.extra}


def latest_events(asset: Asset, limit: int | None) -> list[Event]:
    """Its last `limit` events, or all, the newest first."""
    events = asset_events(asset)
    if isinstance(events, list) or limit is None:  # Airflow 3.1 has fetched them all by now
        events = list(events)[::-1][:limit]
    else:
        events = events.ascending(False).limit(limit)
    return [Event(event.extra or {}, event.timestamp) for event in events]


def last_event(asset: Asset, is_wanted: Callable[[Event], bool]) -> Event | None:
    """The wanted one with the latest date, and of those the last that was sent.

    So the event of a backfill, though it is the newest, does not hide those of later dates.
    """
    for most in (_FIRST_PAGE, None):
        events = latest_events(asset, most)
        found = max(filter(is_wanted, events), key=lambda event: event.as_of, default=None)
        # No event is dated later than it was sent.
        if len(events) < _FIRST_PAGE or (found and found.as_of >= events[-1].timestamp):
            break
    return found


def has_model(event: Event) -> bool:
    return "model_uri" in event.extra


def has_result(event: Event) -> bool:
    """A training's or a dataset's. An event that was made by hand may have none."""
    return has_model(event) or {"uri", "fingerprint"} <= event.extra.keys()
