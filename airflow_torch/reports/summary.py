"""The part of a training's report that runs are compared by."""

from collections.abc import Mapping
from typing import Any

from airflow_torch.metrics.curves import Curves
from airflow_torch.reports.job import JobHistory
from airflow_torch.reports.report import shrunk


def summarize(
    description: Mapping[str, Any],
    curves: Curves,
    jobs: JobHistory,
    progress: Mapping[str, Any],
    result: Mapping[str, Any],
    room: int,
) -> dict[str, Any]:
    """`description` is a `JobRecord`'s. It keeps all its keys within `room`, and loses the ends of lists."""
    metrics = curves.extremes()
    for name, last in result.get("metrics", {}).items():  # an unchanged script has these, and no curves
        metrics[name] = {"low": None, "high": None, **metrics.get(name, {}), "last": last}
    settings = dict(description.get("settings", {}))
    if strategy := progress.get("strategy"):  # the script may have chosen it
        settings.setdefault("torchrun.strategy", strategy)
    summary = {
        "settings": [{"name": name, "text": text} for name, text in settings.items()],
        "metrics": [{"name": name, **_within_bounds(values)} for name, values in metrics.items()],
        "steps": result.get("steps") or progress.get("step"),
        "seconds": jobs.total("seconds"),
        "gpu_seconds": jobs.total("gpu_seconds"),
        "datasets": description.get("datasets", []),
        "model": result.get("model_uri"),
        "parent": description.get("parent") or progress.get("parent"),
    }
    summary = shrunk(summary, room)
    return summary | {"settings": {one["name"]: one["text"] for one in summary["settings"]}}


def _within_bounds(values: Mapping[str, float | None]) -> dict[str, float | None]:
    """The bounds of a curve that was stored have been rounded, and its last value has not."""
    finite = [value for value in values.values() if value is not None]
    return {"last": values["last"], "low": min(finite, default=None), "high": max(finite, default=None)}
