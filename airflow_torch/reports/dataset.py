"""The report of a task that writes a dataset."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from statistics import median
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_torch.reports.report import TaskReport, shrunk

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.datasets.manifest import Shard

Item = TypeVar("Item")

_MOST_BARS = 60
_MOST_EXAMPLES = 5


class DatasetReport(TaskReport):
    kind = "dataset"

    def __init__(self, try_number: int = 0) -> None:
        super().__init__(try_number)
        self._progress: dict[str, Any] = {"stage": "Looking at the input"}
        self._dataset: Dataset | None = None
        self._rows_reused: int | None = None
        self._drift: dict[str, Any] | None = None

    def begin_stage(self, stage: str) -> None:
        self._progress = {"stage": stage}

    def advance(self, done: int, total: int) -> None:
        self._progress = {**self._progress, "done": done, "total": total}

    def counted(self, stage: str, results: Iterable[Item], total: int) -> Iterator[Item]:
        self.begin_stage(stage)
        for done, result in enumerate(results, 1):
            self.advance(done, total)
            yield result

    def show(self, dataset: Dataset, rows_reused: int | None = None) -> None:
        """`rows_reused` are by default the dataset's rows that the result does not count as built."""
        self._dataset, self._rows_reused = dataset, rows_reused

    def show_drift(self, drift: Mapping[str, Any], exceeded: Collection[tuple[str | None, str]]) -> None:
        """The result's `drift`, and each column and figure that is past its limit."""
        columns = [
            {"name": name, **figures, "exceeded": [figure for column, figure in exceeded if column == name]}
            for name, figures in drift["columns"].items()
        ]
        # A report may be cut short, so the columns at fault come first.
        columns.sort(key=lambda column: not column["exceeded"])
        odd_size = (None, "rows") in exceeded
        self._drift = {**drift, "columns": columns, "column_count": len(columns), "rows_exceeded": odd_size}

    def _body(self, room: int) -> dict[str, Any]:
        body: dict[str, Any] = {"progress": self._progress, "failures": self._failures, "drift": self._drift}
        if self._dataset:
            body |= {"reused": self._result.get("reused", False), **_describe(self._dataset)}
            body["uri"] = self._result.get("uri", self._dataset.uri)  # predictions lie in a folder of it
            if (built := self._result.get("rows_built")) is not None:
                rest = max(0, sum(self._dataset.rows.values()) - built)
                reused = rest if self._rows_reused is None else self._rows_reused
                body |= {"rows_built": built, "rows_reused": reused}
        return shrunk(body, room)


def _describe(dataset: Dataset) -> dict[str, Any]:
    manifest = dataset.manifest
    return {
        "format": manifest.kind,
        "bad_rows": manifest.details.get("bad_rows", 0),
        "left_out": manifest.details.get("left_out", {}),
        "notes": manifest.details.get("notes", []),
        "splits": [{"name": name, **_balance(shards)} for name, shards in manifest.splits.items()],
        "split_count": len(manifest.splits),
        "columns": [{"name": field.name, "type": str(field.type)} for field in manifest.schema],
        "column_count": len(manifest.schema),
        "features": [
            {"name": name, "kind": state["kind"], "parts": list(_fitted_parts(state))}
            for name, state in manifest.features.items()
        ],
        "part_count": sum(len(state["columns"]) for state in manifest.features.values()),
    }


def _balance(shards: list[Shard]) -> dict[str, Any]:
    sizes = sorted((shard.size for shard in shards), reverse=True) or [0]
    count = min(len(sizes), _MOST_BARS)
    return {
        "rows": sum(shard.rows for shard in shards),
        "bytes": sum(sizes),
        "shards": len(shards),
        "least_bytes": sizes[-1],
        "median_bytes": median(sizes),
        # Evenly picked, from the largest to the smallest.
        "sizes": [sizes[index * (len(sizes) - 1) // max(count - 1, 1)] for index in range(count)],
    }


def _fitted_parts(state: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Only the classes of a label are named: a vocabulary may hold personal data."""
    start = 0
    for index, column in enumerate(state["columns"]):
        match state["kind"]:
            case "numeric" if (width := state["widths"][index]) > 1:
                fitted, start = f"{width:,} numbers", start + width
            case "numeric":
                fitted, start = f"mean {state['mean'][start]:.5g}, std {state['std'][start]:.5g}", start + 1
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
        yield {"column": column, "fitted": fitted}
