"""What the fit gathered from one part. It is stored with the part, so a later fit need not read the rows.

Its counts also tell whether the part's ids still hold, once a vocabulary has changed.
"""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from airflow_torch.errors import DataError
from airflow_torch.prepare.encoding.counts import Counts
from airflow_torch.prepare.encoding.fitted import Fitted
from airflow_torch.prepare.encoding.fitting import FeatureFitter
from airflow_torch.prepare.encoding.vocabulary import Ids, vocabulary_of
from airflow_torch.storage.hashing import checksum, digest

_STATES_NAME = "statistics.json"
_UNKNOWN, _NULL = -1, -2


@dataclass
class PartStatistics:
    train: FeatureFitter
    held_out: FeatureFitter  # of all other splits: only the values that have ids

    @classmethod
    def empty(cls, fitter: FeatureFitter) -> "PartStatistics":
        return cls(fitter.copy_for_task(), fitter.copy_for_task(held_out=True))

    def to_bytes(self) -> bytes:
        """A zip file. In its JSON, `{"table": name}` stands for an Arrow stream beside it."""
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:

            def store(table: pa.Table) -> dict[str, str]:
                name, options = f"{len(archive.filelist)}.arrows", pa.ipc.IpcWriteOptions(compression="zstd")
                with pa.ipc.new_stream(sink := io.BytesIO(), table.schema, options=options) as writer:
                    writer.write_table(table)
                archive.writestr(name, sink.getvalue())
                return {"table": name}

            states = json.dumps([self.train.dump(), self.held_out.dump()], default=store)
            archive.writestr(_STATES_NAME, states)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, fitter: FeatureFitter) -> "PartStatistics":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:

            def load(found: dict[str, Any]) -> Any:
                is_table = found.keys() == {"table"}
                return pa.ipc.open_stream(archive.read(found["table"])).read_all() if is_table else found

            train, held_out = json.loads(archive.read(_STATES_NAME), object_hook=load)
        statistics = cls.empty(fitter)
        statistics.train.restore(train)
        statistics.held_out.restore(held_out)
        return statistics


class EncodingUse(NamedTuple):
    """What one part makes of the fitted features."""

    digests: dict[str, str]  # by feature; equal ones mean equal encoded rows
    # By column: the shares of values that `fitted_from` has no id for (`unseen`), and that have none now
    # (`unknown`); and the number of `distinct` ones.
    figures: dict[str, dict[str, float]]


class Encoding:
    """The fitted features, as far as they decide the rows of a part."""

    def __init__(self, fitted: Mapping[str, Fitted], earlier: Mapping[str, Fitted]) -> None:
        self._digests = {name: digest(one.to_json()) for name, one in fitted.items()}
        self._fitted = fitted
        self._earlier = earlier
        self._ids: dict[tuple[str, str], Ids] = {}

    def use_by(self, statistics: PartStatistics) -> EncodingUse:
        ids_used: dict[str, list[str]] = {}
        figures: dict[str, dict[str, float]] = {}
        held_out = statistics.held_out.counts()
        for (name, column), train in statistics.train.counts().items():
            used, found = self._look_up(name, column, [train, held_out[name, column]])
            ids_used.setdefault(name, []).append(used)
            if found:
                figures.setdefault(column, found)
        return EncodingUse(self._digests | {name: digest(ids) for name, ids in ids_used.items()}, figures)

    def _look_up(self, name: str, column: str, counted: list[Counts]) -> tuple[str, dict[str, float]]:
        if (name, column) not in self._ids:
            self._ids[name, column] = Ids.of(vocabulary_of(self._fitted[name], column))
        tables = [table for one in counted if (table := one.table()).num_rows]
        if not tables:
            return "" if all(one.is_exact for one in counted) else self._digests[name], {}
        table = pa.concat_tables(tables).sort_by("value")
        values, counts = table["value"].combine_chunks(), table["count"].to_numpy()
        try:
            ids = self._ids[name, column].look_up(values, _UNKNOWN, _NULL)
        except DataError:  # encoding the rows will say why
            return self._digests[name], {}
        total, unknown = sum(one.total for one in counted), ids == _UNKNOWN
        figures = {"unknown": float(counts[unknown].sum() / total), "distinct": len(values.unique())}
        if kept := len(vocabulary_of(self._earlier.get(name), column)):
            figures["unseen"] = float(counts[unknown | (ids >= kept)].sum() / total)
        is_exact = all(one.is_exact for one in counted)
        return checksum(np.ascontiguousarray(ids)) if is_exact else self._digests[name], figures
