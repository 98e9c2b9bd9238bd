"""How each output is spread over the rows, gathered as they are scored."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import is_list
from airflow_torch.datasets.columns.lists import decoded, is_text
from airflow_torch.prepare.spread import Spread

MOST_OUTPUTS = 24
MOST_CLASSES = 10_000
_MOST_NAMED, _LONGEST_NAME = 12, 200


@dataclass
class OutputSpread:
    """Of one output. The items of lists all count."""

    classes: Sequence[Any]  # of the model's label
    values: int = 0
    numbers: Spread = field(default_factory=Spread)
    counts: Counter[Any] | None = field(default_factory=Counter)  # None once they are not classes
    highest: Counter[int] | None = field(default_factory=Counter)  # None unless rows have a score per class

    def add(self, column: pa.Array) -> None:
        items = decoded(column)
        while is_list(items.type):
            items = decoded(items.flatten())
        if pa.types.is_string_view(items.type):  # which Arrow cannot measure
            items = items.cast(pa.large_string())
        batch, kind = OutputSpread(self.classes, len(items) - items.null_count, counts=None), items.type
        if pa.types.is_floating(kind) or pa.types.is_integer(kind):
            batch.numbers = Spread.of(items.to_numpy(zero_copy_only=False))
        if self.counts is not None and _may_be_classes(items):
            found = pc.value_counts(items.drop_null())
            batch.counts = Counter(dict(zip(*(one.to_pylist() for one in found.flatten()), strict=True)))
        batch.highest = _count_highest(column, len(self.classes))
        self.merge(batch)

    def merge(self, other: "OutputSpread") -> None:
        self.values += other.values
        self.numbers = self.numbers.merged(other.numbers)
        self.counts, self.highest = _add(self.counts, other.counts), _add(self.highest, other.highest)

    def to_json(self, *, may_be_ids: bool) -> dict[str, Any]:
        """With `may_be_ids`, whole numbers in the range of the classes are taken for their ids."""
        if self.highest:
            return {"of": "highest", **_most_common(self.highest, self.classes)}
        counts, ids = self.counts or Counter(), range(len(self.classes))
        # Of the classes 1 to 5, a 2 may be the class itself as well as the id of the class 3.
        may_be_ids = may_be_ids and bool(counts.keys() - set(self.classes))
        if may_be_ids and all(type(value) is int and value in ids for value in counts):
            return {"of": "ids", **_most_common(counts, self.classes)}
        if self.numbers.counts and not 0 < len(counts) <= _MOST_NAMED:
            return {"of": "numbers", "spread": self.numbers}
        # Text that seldom repeats is no class, and may be personal.
        is_free_text = 2 * len(counts) > self.values and any(
            isinstance(value, str) for value in counts.keys() - set(self.classes)
        )
        return {"of": "values", **_most_common(counts, ())} if counts and not is_free_text else {"of": None}


class OutputSpreads:
    """Each partition fills one, and they are merged."""

    def __init__(self, classes: Sequence[Any]) -> None:
        self._classes = classes
        self._outputs: dict[str, OutputSpread] = {}

    def watch(self, scored: Iterable[pa.RecordBatch], key_count: int) -> Iterator[pa.RecordBatch]:
        for batch in scored:
            for name in batch.schema.names[key_count:][:MOST_OUTPUTS]:
                self._of(name).add(batch.column(name))
            yield batch

    def merge(self, other: "OutputSpreads") -> None:
        for name, spread in other._outputs.items():
            self._of(name).merge(spread)

    def to_json(self) -> list[dict[str, Any]]:
        """Of two outputs of whole numbers, nothing tells which is the class."""
        whole = sum(bool(one.counts and one.numbers.counts) for one in self._outputs.values())
        return [{"name": name, **one.to_json(may_be_ids=whole == 1)} for name, one in self._outputs.items()]

    def _of(self, name: str) -> OutputSpread:
        return self._outputs.setdefault(name, OutputSpread(self._classes))


def classes_of(features: Mapping[str, Any]) -> list[Any]:
    """Those of the model's label, if it has just one."""
    labels = [state["classes"] for state in features.values() if state["kind"] == "label"]
    return labels[0] if len(labels) == 1 and len(labels[0]) <= MOST_CLASSES else []


def _may_be_classes(items: pa.Array) -> bool:
    if is_text(items.type):
        return (pc.max(pc.utf8_length(items)).as_py() or 0) <= _LONGEST_NAME
    return any(
        is_kind(items.type) for is_kind in (pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    )


def _count_highest(column: pa.Array, classes: int) -> Counter[int] | None:
    if classes < 2 or not (is_list(column.type) and pa.types.is_floating(column.type.value_type)):
        return None
    if pc.not_equal(pc.list_value_length(column), classes).true_count:
        return None
    scores = column.flatten().to_numpy(zero_copy_only=False).reshape(-1, classes)
    return Counter(scores[~np.isnan(scores).any(axis=1)].argmax(axis=1).tolist())


def _add(total: Counter[Any] | None, more: Counter[Any] | None) -> Counter[Any] | None:
    if total is None or more is None:
        return None
    total.update(more)
    return total if len(total) <= MOST_CLASSES else None


def _most_common(counts: Counter[Any], names: Sequence[Any]) -> dict[str, Any]:
    first = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:_MOST_NAMED]
    classes = [{"name": str(names[value] if names else value), "count": count} for value, count in first]
    return {"classes": classes, "class_count": len(counts), "count": counts.total()}
