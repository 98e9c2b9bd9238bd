"""What the steps of a build share: the units, where they are stored, and how tasks are run on them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.prepare.bad_rows import BadRow
from airflow_torch.prepare.chunks import Chunk
from airflow_torch.prepare.config import PrepareConfig
from airflow_torch.prepare.output import Output, StoredSchema, UnitOutput
from airflow_torch.prepare.tasks import ChunkTask, Mapper, ShardWriter, WrittenShard


@dataclass(frozen=True)
class Work:
    source: Dataset
    config: PrepareConfig
    outputs: list[UnitOutput]
    store: Output
    writer: ShardWriter
    mapper: Mapper
    explain: Callable[[str], None]  # gets each reason why stored parts are not reused

    def unstored(self) -> list[UnitOutput]:
        return [one for one in self.outputs if one.part is None]

    def place(self, chunks: list[Chunk], outputs: list[UnitOutput]) -> None:
        for chunk in chunks:
            chunk.folder = self.store.folder(outputs[chunk.unit].unit)

    def by_unit(
        self, task: ChunkTask, chunks: list[Chunk], outputs: list[UnitOutput]
    ) -> Iterator[tuple[UnitOutput, Iterator[tuple[Chunk, Any]]]]:
        """Each unit with the results of its chunks, which must all be taken before the next unit's."""
        results = zip(chunks, self.mapper(task, chunks) if chunks else (), strict=True)
        counts = Counter(chunk.unit for chunk in chunks)
        for unit, output in enumerate(outputs):
            output.is_built = True
            yield output, islice(results, counts[unit])
        next(results, None)  # which lets the mapper end

    def finish(self, output: UnitOutput, written: list[WrittenShard], schema: StoredSchema) -> None:
        output.shards = written
        output.narrowest = schema.own(output) if written else None
        schema.add([output])
        self.store.finish(output, schema.common())

    def first_rows(self) -> dict[UnitOutput, Counter[str]]:
        """Where each unit begins in each split."""
        firsts, before = {}, Counter[str]()
        for output in self.outputs:
            firsts[output], before = before, before + Counter(output.rows)
        return firsts

    def bad_rows(self) -> list[BadRow]:
        """Numbered within their splits."""
        firsts, splits = self.first_rows(), list(self.source.rows)
        rows = [bad._replace(row=bad.row + firsts[one][bad.split]) for one in firsts for bad in one.bad_rows]
        return sorted(rows, key=lambda bad: splits.index(bad.split))
