"""Counts a column's values in bounded memory, with a result that does not depend on the sharding.

Up to `limit` distinct values, counts are exact. Past that they become a Misra-Gries summary, which still
holds every value that makes up more than 1 / (limit + 1) of the column. Which rarer ones it holds depends
on the order, so its values are counted again, exactly, and the rarer ones are left out.
"""

import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.errors import DataError
from airflow_torch.storage.location import Location

MAX_VOCABULARY = 1_000_000
MAX_VOCABULARY_BYTES = 512 << 20

_SMALL_BYTES = 64 << 10
_NO_COUNTS = pa.schema({"value": pa.large_string(), "count": pa.int64()}).empty_table()


class Counts:
    """:param overflow_advice: if given, more than `limit` distinct values are an error, with this advice"""

    def __init__(self, limit: int, *, overflow_advice: str | None = None) -> None:
        self.total = 0
        self.is_exact = True
        self._limit = limit
        self._overflow_advice = overflow_advice
        self._parts: list[pa.Table] = []
        self._rows = 0
        self._new_bytes = 0
        self._compacted = 0
        self._spill_file: Location | None = None
        self._candidates: pa.Array | None = None

    def add(self, values: pa.Array) -> None:
        counted = pc.value_counts(values.drop_null())
        self.total += len(values) - values.null_count
        self._append(pa.table({"value": counted.field("values"), "count": counted.field("counts")}))

    def merge(self, other: "Counts") -> None:
        self.total += other.total
        self.is_exact &= other.is_exact
        if other._spill_file is not None:
            self._append(pa.ipc.open_stream(other._spill_file.read_bytes()).read_all())
        for part in other._parts:
            self._append(part)

    def dump(self) -> dict[str, Any]:
        table = self.table()
        return {"total": self.total, "is_exact": self.is_exact, "counts": table}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.total, self.is_exact = state["total"], state["is_exact"]
        if (table := state["counts"]).num_rows:
            self._parts, self._rows, self._compacted = [table], table.num_rows, table.num_rows

    def table(self) -> pa.Table:
        """Each `value` once, with its `count`."""
        self._compact()
        return self._parts[0] if self._parts else _NO_COUNTS

    def allow_overflow(self) -> None:
        self._overflow_advice = None

    def spill(self, folder: Location) -> None:
        """Move large counts to a file, so that the merging process holds one task's at a time."""
        self._compact()
        self._candidates = None
        if self._parts and self._parts[0].nbytes > _SMALL_BYTES:
            table = self._parts.pop()
            self._spill_file = folder / f"{uuid.uuid4().hex}.arrows"
            with (
                self._spill_file.atomic_write() as draft,
                pa.ipc.new_stream(str(draft), table.schema) as writer,
            ):
                writer.write_table(table)

    def recount(self) -> "Counts | None":
        """Empty counts for a second pass over the column, if one is needed."""
        self._compact()
        if self.is_exact:
            return None
        again = Counts(self._limit)
        again._candidates = self._parts[0]["value"].combine_chunks()
        return again

    @property
    def least_count(self) -> int:
        """How often a value must occur to be sure of a place."""
        return 1 if self._candidates is None else self.total // (self._limit + 1) + 1

    def vocabulary(
        self, min_count: int = 1, max_size: int | None = None, only: Callable[[Any], bool] | None = None
    ) -> list:
        """The most frequent values, sorted. Among equally frequent ones, the smaller are kept."""
        self._compact()
        if not self._parts:
            return []
        table = self._parts[0].filter(pc.field("count") >= max(min_count, self.least_count))
        if only is not None:
            table = table.filter(pa.array(map(only, table["value"].to_pylist()), pa.bool_()))
        if max_size is not None:
            table = table.sort_by([("count", "descending"), ("value", "ascending")]).slice(0, max_size)
        return table.sort_by("value")["value"].to_pylist()

    def _append(self, part: pa.Table) -> None:
        self._parts.append(part)
        self._rows += part.num_rows
        self._new_bytes += part.nbytes
        is_large = len(self._parts) > 1000 or self._new_bytes > MAX_VOCABULARY_BYTES // 2
        # Waiting until the rows have doubled keeps the work linear.
        if self._rows > max(2 * self._compacted, self._limit // 8) or is_large:
            self._compact()

    def _compact(self) -> None:
        if not self._parts:
            return
        table = pa.concat_tables(self._parts)
        if self._candidates is not None:
            table = table.filter(pc.is_in(table["value"], self._candidates))
        sums = table.group_by("value", use_threads=False).aggregate([("count", "sum")])
        table = pa.table({"value": sums["value"], "count": sums["count_sum"]})
        if table.num_rows > self._limit:
            table = self._drop_rarest(table)
        if table["value"].nbytes > MAX_VOCABULARY_BYTES:
            raise DataError(
                f"its distinct values take over {MAX_VOCABULARY_BYTES:,} bytes. Use Tokens for long texts, "
                "or hash the column in transform."
            )
        self._parts, self._new_bytes = [table], 0
        self._rows = self._compacted = table.num_rows

    def _drop_rarest(self, table: pa.Table) -> pa.Table:
        if self._overflow_advice is not None:
            raise DataError(f"it has over {self._limit:,} distinct values. {self._overflow_advice}")
        self.is_exact = False
        counts = table["count"].to_numpy()
        lowered = counts - np.partition(counts, -self._limit - 1)[-self._limit - 1]
        return pa.table({"value": table["value"], "count": lowered}).filter(pa.array(lowered > 0))
