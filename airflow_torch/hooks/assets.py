"""Attaches a task's result to its asset events, and reads results back from them."""

from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import Asset

from airflow_torch.hooks.internals import AssetRef, asset_events


def attach_result(result: Mapping[str, Any], outlets: Iterable[Any], context: Mapping[str, Any]) -> None:
    """An alias is left alone: only the user's own callback knows which assets it stands for."""
    for outlet in outlets if "outlet_events" in context else ():
        if isinstance(outlet, Asset | AssetRef):
            event = context["outlet_events"][outlet]
            event.extra = {**result, **event.extra}


def latest_event_extras(asset: Asset, limit: int | None) -> list[Mapping[str, Any]]:
    """The extras of its last `limit` events, or of all, the newest first."""
    events = asset_events(asset)
    if isinstance(events, list) or limit is None:  # Airflow 3.1 has fetched them all by now
        return [event.extra or {} for event in list(events)[::-1][:limit]]
    return [event.extra or {} for event in events.ascending(False).limit(limit)]


_EVENTS_TO_SEARCH = 100


def last_published_result(asset: Asset) -> Mapping[str, Any] | None:
    """A training's result or a dataset's. Events without one, such as those made by hand, are passed over.

    An Asset is also an `os.PathLike`, so tell it apart before taking an argument for a path.
    """
    extras = latest_event_extras(asset, _EVENTS_TO_SEARCH)
    return next((one for one in extras if "model_uri" in one or {"uri", "fingerprint"} <= one.keys()), None)
