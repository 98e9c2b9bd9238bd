"""The little of each stored report that a table of many needs. One that cannot be read gives None."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from airflow_torch.reports.report import FORMAT_VERSION

# Whoever may edit a task instance can store anything under our key, and that must not hide the other rows.
_MALFORMED = KeyError, TypeError, ValueError, AttributeError


def training_row(report: Any) -> dict[str, Any] | None:
    with suppress(*_MALFORMED):
        if report["version"] <= FORMAT_VERSION and report["kind"] == "training":
            summary = report.get("summary") or _summary_of_old(report)
            return {
                **{key: report[key] for key in ("state", "try", "time", "uri")},
                **{key: summary[key] for key in ("settings", "metrics", "seconds", "datasets")},
                **{key: summary[key] for key in ("model", "parent")},
                "fit": report.get("fit", 1),
                "has_curves": bool(report["curves"]),
            }
    return None


def contest_row(report: Any) -> dict[str, Any] | None:
    with suppress(*_MALFORMED):
        if report["version"] <= FORMAT_VERSION:
            contest = report["contest"]
            return {
                **{key: contest[key] for key in ("metric", "mode", "score", "reason")},
                "model": contest["model_uri"],
                "uri": report.get("training_uri"),
                "asset": report.get("asset"),
                "is_scored": contest["dataset"] is not None,  # rather than taken from the training's log
                "has_won": contest["published"],
                "is_published": contest["published"] and report["state"] == "success",
            }
    return None


def _summary_of_old(report: Mapping[str, Any]) -> dict[str, Any]:
    """For a report from before summaries. Its settings are unknown, which is not the same as none."""
    return {
        "settings": None,
        "metrics": [_extremes(curve) for curve in report["curves"]],
        "seconds": None,
        "datasets": [],
        "model": report["model_uri"],
        "parent": None,
    }


def _extremes(curve: Mapping[str, Any]) -> dict[str, Any]:
    """As `Curves.extremes`, without unpacking: that takes over half a second for 200 reports."""
    lows, highs = ([n for n in curve.get(end, curve["mean"]) if n is not None] for end in ("low", "high"))
    extremes = {"low": min(lows, default=None), "high": max(highs, default=None)}
    return {"name": curve["name"], "last": curve["last"], **extremes}
