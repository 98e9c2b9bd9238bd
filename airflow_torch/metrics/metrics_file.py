"""metrics.json: how a script that knows nothing of this package reports its metrics."""

import json
import math
from collections.abc import Iterator
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location

METRICS_NAME = "metrics.json"
# They travel in an XCom and in asset events.
_MOST_BYTES = 1 << 20
_MOST_METRICS = 1000
_CURE = 'Write one JSON object of numbers, such as {"valid_loss": 0.25}.'


def read_metrics(output: Location) -> dict[str, float | None]:
    """The numbers in the output folder's file, with None for one that is not finite."""
    entries = _read_entries(output / METRICS_NAME)
    return {name: _if_finite(value) for name, value in entries.items() if _is_number(value)}


def check_metric(output: Location, name: str) -> None:
    """Raises if the file is there and is the reason why a result lacks that metric."""
    entries = _read_entries(file := output / METRICS_NAME)
    if name in entries and not _is_number(entries[name]):
        raise ConfigurationError(f"In {file}, {name!r} is {entries[name]!r:.100}, not a number. {_CURE}")


def _read_entries(file: Location) -> dict[str, Any]:
    if not file.exists() or file.is_folder():
        return {}
    if (size := file.size()) > _MOST_BYTES:
        raise ConfigurationError(f"{file} has {size:,} bytes, and the limit is {_MOST_BYTES:,}. {_CURE}")
    try:
        document = json.loads(file.read_bytes())
        entries = dict(_flatten(document, "")) if isinstance(document, dict) else None
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(
            f"{file} is not JSON: {error}. {_CURE} Let only one rank write it."
        ) from None
    if entries is None:
        raise ConfigurationError(f"{file} holds {document!r:.100}, which is no JSON object. {_CURE}")
    if len(entries) > _MOST_METRICS:
        raise ConfigurationError(f"{file} has {len(entries):,} values, and the limit is {_MOST_METRICS:,}.")
    return entries


def _flatten(document: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _is_number(value: Any) -> bool:
    """pandas and orjson write NaN as null."""
    return value is None or type(value) in (int, float)


def _if_finite(value: float | None) -> float | None:
    try:
        return value if value is not None and math.isfinite(value) else None
    except OverflowError:
        return None
