"""Many columns of one type as one column of lists, so that a piece of a wide table costs no call for each."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from airflow_torch.datasets.columns.to_numpy import tensor_dtype, to_numpy

_FEWEST_COLUMNS = 64


class ColumnGroups:
    """`group` joins the columns of a table, and `ungroup` parts them again in a batch."""

    def __init__(self, fields: Sequence[pa.Field]) -> None:
        alike: dict[pa.DataType, list[int]] = defaultdict(list)
        for index, field in enumerate(fields):
            if (pa.types.is_integer(field.type) or pa.types.is_floating(field.type)) and not tensor_dtype(
                field
            ):
                alike[field.type].append(index)
        self._fields = fields
        self._groups = [group for group in alike.values() if len(group) >= _FEWEST_COLUMNS]
        self._singles = sorted(set(range(len(fields))).difference(*self._groups))
        self.names = [field.name for field in fields]
        # By the group's name, which is that of its first member.
        self.members = {
            self.names[group[0]]: [self.names[index] for index in group] for group in self._groups
        }
        self.fields = [fields[index] for index in self._singles] + [
            pa.field(self.names[group[0]], pa.list_(fields[group[0]].type, len(group)))
            for group in self._groups
        ]

    def group(self, table: pa.Table) -> pa.Table:
        """From a table of the fields that were given to one of `self.fields`."""
        if not self._groups:
            return table
        grouped = [table.column(index) for index in self._singles]
        for group in self._groups:
            rows = np.empty((table.num_rows, len(group)), self._fields[group[0]].type.to_pandas_dtype())
            for first in range(0, len(group), _FEWEST_COLUMNS):  # few enough to stay in the processor's cache
                part = group[first : first + _FEWEST_COLUMNS]
                arrays = [_values(self._fields[at], table.column(at)) for at in part]
                rows[:, first : first + len(part)] = np.array(arrays).T
            grouped.append(pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), len(group)))
        return pa.Table.from_arrays(grouped, schema=pa.schema(self.fields))

    def ungroup(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """From a batch of `self.fields`, each group transposed, to one of the given fields in their order."""
        if not self.members:
            return batch
        whole = dict.fromkeys(self.names, torch.empty(0)) | batch
        for name, members in self.members.items():
            whole.update(zip(members, batch[name].unbind(), strict=True))
        return whole


def _values(field: pa.Field, column: pa.ChunkedArray) -> Any:
    """Only nulls need `to_numpy`, whose look at the type costs more than a short column's copy."""
    return to_numpy(field, column.combine_chunks()) if column.null_count else column.to_numpy()
