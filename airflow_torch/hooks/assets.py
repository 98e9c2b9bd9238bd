"""Results on Airflow's asset events."""

from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import Asset
from airflow.sdk.definitions.asset import AssetRef
from airflow.sdk.execution_time.context import InletEventsAccessors


def attach_result(result: Mapping[str, Any], outlets: Iterable[Any], context: Mapping[str, Any]) -> None:
    """An alias is left alone: only the user's own callback knows which assets it stands for."""
    for outlet in outlets if "outlet_events" in context else ():
        if isinstance(outlet, Asset | AssetRef):
            event = context["outlet_events"][outlet]
            event.extra = {**result, **event.extra}


def latest_extras(asset: Asset, most: int | None) -> list[Mapping[str, Any]]:
    """What its last events carry, the newest first. With `most=None`, all of them.

    The asset is not made an inlet of the task, which would draw a loop in Airflow's graph.
    """
    events = InletEventsAccessors([asset])[asset]
    if isinstance(events, list) or most is None:  # Airflow 3.1 has fetched them all by now
        return [event.extra or {} for event in list(events)[::-1][:most]]
    return [event.extra or {} for event in events.ascending(False).limit(most)]
