"""Counts the tokens of text in batches, on the host and ahead of the loop, so that no step waits for it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.columns.to_numpy import length_names
from airflow_torch.loading.buffers import WindowBuffer

_KINDS = ("text", "tokens")


class TokenCounter:
    """Of the `Text` and `Tokens` features among a loader's fields, without padding."""

    def __init__(self, fields: Sequence[pa.Field], features: Mapping[str, Any]) -> None:
        texts = [field for field in fields if features.get(field.name, {}).get("kind") in _KINDS]
        self._ragged = [field.name for field in texts if length_names(field)]
        self.packed_per_row: int = sum(getattr(field.type, "list_size", 0) for field in texts)

    def count(self, buffer: WindowBuffer, positions: np.ndarray) -> Iterable[int]:
        """For each row of `positions`, which is a batch."""
        packed = self.packed_per_row * positions.shape[1]
        if not self._ragged:
            return repeat(packed)
        ragged = [buffer.lengths(name).take(positions).sum(axis=1) for name in self._ragged]
        return (np.sum(ragged, axis=0) + packed).tolist()
