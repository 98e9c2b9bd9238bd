"""Finds the result that an asset last carried."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import Asset

from airflow_torch.hooks.assets import latest_extras

_EVENTS_TO_SEARCH = 100


def last_published(asset: Asset) -> Mapping[str, Any] | None:
    """A training's result or a dataset's. Events without one, such as those made by hand, are passed over.

    An Asset is also an `os.PathLike`, so tell it apart before taking an argument for a path.
    """
    extras = latest_extras(asset, _EVENTS_TO_SEARCH)
    return next((one for one in extras if "model_uri" in one or {"uri", "fingerprint"} <= one.keys()), None)
