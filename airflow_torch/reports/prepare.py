"""The report of prepare: what it built, the drift, and the fitted features."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_torch.reports.dataset import DatasetReport, picture

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset

_MOST_EXAMPLES = 5


class PrepareReport(DatasetReport):
    def show_fresh_fit(self) -> None:
        """There is no earlier fit to measure drift from."""
        self._add(is_fitted_afresh=True)

    def show_parts(self, built: int, total: int, reasons: Sequence[str]) -> None:
        """`reasons` say why stored parts could not be reused."""
        self._add(parts={"built": built, "total": total, "reasons": list(reasons)})

    def show_drift(self, drift: Mapping[str, Any], exceeded: Collection[tuple[str | None, str]]) -> None:
        """The result's `drift`, and each column and figure that is past its limit."""
        columns = [
            {"name": name, **figures, "exceeded": [figure for column, figure in exceeded if column == name]}
            for name, figures in drift["columns"].items()
        ]
        # A report may be cut short, so the columns at fault come first.
        columns.sort(key=lambda column: not column["exceeded"])
        odd_size = (None, "rows") in exceeded
        self._add(
            drift={**drift, "columns": columns, "column_count": len(columns), "rows_exceeded": odd_size}
        )

    def _describe(self, dataset: Dataset) -> dict[str, Any]:
        features, spreads = dataset.manifest.features, dataset.manifest.details.get("spreads", {})
        return super()._describe(dataset) | {
            "features": [
                {"name": name, "kind": state["kind"], "parts": list(_fitted_parts(state, spreads))}
                for name, state in features.items()
            ],
            "part_count": sum(len(state["columns"]) for state in features.values()),
        }


def _figure(number: float) -> str:
    return f"{number:,.0f}" if 1e4 <= abs(number) < 1e15 else f"{number:.5g}"


def _fitted_parts(state: dict[str, Any], spreads: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Only the classes of a label are named: a vocabulary may hold personal data."""
    start = 0
    for index, column in enumerate(state["columns"]):
        match state["kind"]:
            case "numeric" if (width := state["widths"][index]) > 1:
                fitted, start = f"{width:,} numbers", start + width
            case "numeric":
                mean, std = (_figure(state[name][start]) for name in ("mean", "std"))
                fitted, start = f"mean {mean}, std {std}", start + 1
            case "categorical":
                fitted = f"{len(state['vocabularies'][index]):,} values"
            case "label":
                classes = state["classes"]
                more = ", …" if len(classes) > _MOST_EXAMPLES else ""
                fitted = f"{len(classes):,} classes: {', '.join(map(str, classes[:_MOST_EXAMPLES]))}{more}"
            case "tokens" | "text":
                fitted = f"{state['vocab_size']:,} ids"
            case "image":
                fitted = f"pictures of {state['size']} x {state['size']}"
            case "column":
                fitted = f"as {state['dtype']}" if state.get("dtype") else "as it is"
            case kind:
                fitted = kind
        spread = picture(spreads.get(column)) if state["kind"] in ("numeric", "column") else None
        yield {"column": column, "fitted": fitted} | ({"spread": spread} if spread else {})
