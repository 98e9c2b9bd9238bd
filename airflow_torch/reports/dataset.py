"""The report of a task that writes a dataset."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_torch.reports.report import TaskReport, shrunk

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.datasets.manifest import Shard

Item = TypeVar("Item")

_MOST_BARS = 60
_HEIGHTS = "0123456789abcdefghijklmnopqrstuvwxyz"


class DatasetReport(TaskReport):
    kind = "dataset"

    def __init__(self, try_number: int = 0) -> None:
        super().__init__(try_number)
        self._progress: dict[str, Any] = {"stage": "Looking at the input"}
        self._shown: dict[str, Any] = {}

    def begin_stage(self, stage: str) -> None:
        self._progress = {"stage": stage}

    def advance(self, done: int, total: int) -> None:
        self._progress = {**self._progress, "done": done, "total": total}

    def counted(self, stage: str, results: Iterable[Item], total: int) -> Iterator[Item]:
        self.begin_stage(stage)
        for done, result in enumerate(results, 1):
            self.advance(done, total)
            yield result

    def show(self, dataset: Dataset, *, reused: bool, rows_built: int, rows_reused: int) -> None:
        built = {"reused": reused, "rows_built": rows_built, "rows_reused": rows_reused}
        self._add(**built | self._describe(dataset))

    def _add(self, **shown: Any) -> None:
        """In one step, since another thread stores the report."""
        self._shown = self._shown | shown

    def _describe(self, dataset: Dataset) -> dict[str, Any]:
        manifest = dataset.manifest
        # On an object store, the shards of parts lie only outside the dataset's folder.
        has_folders = dataset.folder.is_local or not manifest.parts
        return {
            "uri": dataset.uri,
            "format": manifest.kind,
            "bad_rows": manifest.details.get("bad_rows", 0),
            "notes": manifest.details.get("notes", []),
            "splits": [
                {
                    "name": name,
                    "uri": (dataset.folder / name).uri if has_folders else None,
                    **_balance(shards),
                }
                for name, shards in manifest.splits.items()
            ],
            "split_count": len(manifest.splits),
            "columns": [{"name": field.name, "type": str(field.type)} for field in manifest.schema],
            "column_count": len(manifest.schema),
        }

    def _body(self, room: int) -> dict[str, Any]:
        return shrunk({"progress": self._progress, "failures": self._failures, **self._shown}, room)


def picture(spread: Sequence[Any] | None) -> dict[str, Any] | None:
    """Of a stored `Spread`. Each bar is a letter, as too large a report loses the ends of its lists."""
    low, high, counts = spread or (0, 0, ())
    if not counts:
        return None
    highest = max(counts)
    bars = "".join(_HEIGHTS[math.ceil((len(_HEIGHTS) - 1) * count / highest)] for count in counts)
    return {"low": low, "high": high, "bars": bars}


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
