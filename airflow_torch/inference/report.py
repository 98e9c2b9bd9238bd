"""What scoring noticed about the rows and the outputs. The driver imports this without torch."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from airflow_torch.errors import DataError

log = logging.getLogger(__name__)


@dataclass
class ScoringReport:
    left_out: dict[str, str] = field(default_factory=dict)  # why batches lacked an entry
    unseen: Counter[str] = field(default_factory=Counter)  # rows outside the vocabulary, by column
    non_finite: Counter[str] = field(default_factory=Counter)  # rows with NaN or infinity, by output
    finite: set[str] = field(default_factory=set)  # the outputs that have a finite number somewhere

    @property
    def details(self) -> dict[str, Any]:
        return {"left_out": self.left_out, "unseen": self.unseen, "non_finite": self.non_finite}

    def add(self, other: "ScoringReport") -> None:
        self.left_out |= other.left_out
        self.unseen += other.unseen
        self.non_finite += other.non_finite
        self.finite |= other.finite

    def check_numbers(self, rows: int) -> None:
        for name, count in self.non_finite.items():
            if count == rows and name not in self.finite:
                raise DataError(
                    f"The output {name!r} is NaN or infinite in all {rows:,} rows, so nothing is published. "
                    "Check whether the training diverged, and whether a Column has nulls or NaN."
                )

    def log_summary(self, rows: int) -> None:
        for name, reason in self.left_out.items():
            log.info("Batches went without %r, which the model did not ask for. %s", name, reason)
        for column, count in self.unseen.items():
            level = logging.WARNING if 2 * count > rows else logging.INFO
            log.log(level, "In %d of %d rows, %r has a value outside its vocabulary.", count, rows, column)
        for name, count in self.non_finite.items():
            log.warning(
                "In %d of %d rows, the output %r is NaN or infinite. It is stored as it is.",
                count,
                rows,
                name,
            )


def check_same_outputs(one: pa.Schema, other: pa.Schema) -> None:
    if one != other:
        first, second = (
            [f"{f.name}: {f.type}" for f in a if f not in list(b)] for a, b in ((one, other), (other, one))
        )
        raise DataError(
            f"All batches need the same outputs in one order, and one has {first} where another has "
            f"{second}. Have predict return tensors, or pyarrow arrays of a stated type."
        )
