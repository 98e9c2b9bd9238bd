"""`Text(pack=n)`: lays a split's documents end to end, and cuts them into rows of n tokens.

Where a row begins depends on all the tokens before it, so there are two passes. The first tokenizes each
chunk. The second writes the rows that begin in each, and reads on into the next to fill the last of them.
So the rows are the same however the input is cut into files and tasks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import prefix_errors, values_of
from airflow_torch.datasets.columns.lists import decoded, join_lists, nest, split_lists
from airflow_torch.datasets.columns.to_numpy import DTYPE_KEY
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.chunks import Chunk
from airflow_torch.prepare.encoding.fitted import FeatureConfig, column_errors
from airflow_torch.prepare.encoding.kinds.text import POSITIONS_SUFFIX, FittedText
from airflow_torch.prepare.profile import Survey
from airflow_torch.prepare.tasks import ChunkTask, Mapper, ShardWriter, WrittenShard


def packed_feature(features: Mapping[str, FeatureConfig]) -> str | None:
    """The name of the feature that is packed, which must be the only one."""
    name = next((name for name, feature in features.items() if feature.options.get("pack")), None)
    if name is not None and (others := [other for other in features if other != name]):
        raise ConfigurationError(
            f"Feature {name!r} is packed, so a row holds parts of several documents, and {others} would "
            "belong to none of them. Leave those features out, or use max_length in place of pack."
        )
    return name


@dataclass(frozen=True)
class TokenizeTask(ChunkTask):
    """Stores each document as a row that ends in the end token. It counts the tokens too."""

    stage = "Tokenizing"
    is_tokenizing = True

    name: str
    text: FittedText
    output: ShardWriter
    survey: Survey  # empty

    def _work(
        self, chunk: Chunk, batches: Iterator[pa.RecordBatch]
    ) -> tuple[list[WrittenShard], int, Survey]:
        [column], counts, survey = self.text.columns, [], self.survey.merged([])

        def documents() -> Iterator[pa.RecordBatch]:
            for batch in survey.watch(batches):
                texts = decoded(values_of(batch, column)).cast(pa.large_string())
                for rows in self.text.tokenize(texts.filter(pc.not_equal(texts, ""))):
                    lengths, ids = self._with_end_tokens(rows)
                    counts.append(len(ids))
                    yield pa.record_batch({self.name: join_lists(lengths, pa.array(ids))})

        with prefix_errors(f"Split {chunk.split!r}"), column_errors(self.name, column):
            written = self.output.write(chunk, documents(), lambda batch: batch)
        return written, sum(counts), survey

    def _with_end_tokens(self, rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Some tokenizers, and some texts, end in it already."""
        lengths, ids = np.array(list(map(len, rows))), np.concatenate(rows)
        ends, lacks_end = np.cumsum(lengths), lengths > 0
        lacks_end[lacks_end] = ids[ends[lacks_end] - 1] != self.text.end_id
        return lengths + lacks_end, np.insert(ids, ends[lacks_end], self.text.end_id or 0)


@dataclass
class TokenRange(Chunk):
    """The tokens of its blocks from `skip` on, which make `rows` rows."""

    skip: int = 0
    rows: int = 0


@dataclass(frozen=True)
class PackTask(ChunkTask):
    stage = "Packing"

    size: int
    end_id: int
    output: ShardWriter

    def _work(self, chunk: Chunk, batches: Iterator[pa.RecordBatch]) -> list[WrittenShard]:
        assert isinstance(chunk, TokenRange)
        return self.output.write(chunk, self._rows(chunk, batches), lambda batch: batch)

    def _rows(self, chunk: TokenRange, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        skip, left = chunk.skip, chunk.rows * self.size
        held_ids, held_starts = np.empty(0, np.uint16), np.empty(0, np.bool_)
        for batch in batches:
            lengths, items = split_lists(batch.column(0))
            starts = np.zeros(len(items), np.bool_)
            starts[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
            ids = np.concatenate([held_ids, items.to_numpy()[skip:]])
            starts = np.concatenate([held_starts, starts[skip:]])
            skip, full = max(0, skip - len(items)), min(left, len(ids) // self.size * self.size)
            held_ids, held_starts, left = ids[full:], starts[full:], left - full
            if full:
                yield self._batch(ids[:full], starts[:full])
            if not left:
                return
        # The split's last row. Each token that fills it is a document of its own, which no loss counts.
        filling = (0, self.size - len(held_ids))
        yield self._batch(
            np.pad(held_ids, filling, constant_values=self.end_id),
            np.pad(held_starts, filling, constant_values=True),
        )

    def _batch(self, ids: np.ndarray, starts: np.ndarray) -> pa.RecordBatch:
        """A document that runs on into the next row counts from 0 there, as that is all the model sees."""
        places = np.arange(self.size, dtype=np.uint16 if self.size <= 1 << 16 else np.int32)
        positions = places - np.maximum.accumulate(places * starts.reshape(-1, self.size), axis=1)
        [name] = self.schema.names
        columns = {name: ids, name + POSITIONS_SUFFIX: positions.ravel()}
        arrays = [nest(pa.array(values), [self.size]) for values in columns.values()]
        fields = (
            pa.field(name, array.type, metadata={DTYPE_KEY: b"int64"})
            for name, array in zip(columns, arrays, strict=True)
        )
        return pa.record_batch(arrays, schema=pa.schema(fields))


def pack_text(
    task: TokenizeTask, size: int, chunks: list[Chunk], mapper: Mapper
) -> tuple[list[WrittenShard], list[Survey]]:
    """The packed shards, and the survey of each chunk."""
    results = list(mapper(task, chunks))
    tokenized = [(written, count) for written, count, _ in results if count]
    ranges: list[Chunk] = []
    for split in dict.fromkeys(chunk.split for chunk in chunks):
        if not (parts := [part for part in tokenized if part[0][0].split == split]):
            raise DataError(
                f"Feature {task.name!r} finds no text to pack in split {split!r}: all its rows are null or "
                "empty. Check the column, or leave that split out."
            )
        ranges += _token_ranges(split, parts, size)
    assert task.text.end_id is not None
    packing = PackTask(tokenized[0][0][0].schema, size, task.text.end_id, task.output)
    return [shard for written in mapper(packing, ranges) for shard in written], [one for *_, one in results]


def _token_ranges(split: str, parts: list[tuple[list[WrittenShard], int]], size: int) -> Iterator[TokenRange]:
    """`parts` are the results of the first pass. A row belongs to the part that holds its first token."""
    offsets = np.cumsum([0, *(count for _, count in parts)])
    rows_before = (-(-offsets // size)).tolist()
    for number in range(len(parts)):
        first, stop = rows_before[number : number + 2]
        if first < stop:
            needed = parts[number : np.searchsorted(offsets, stop * size)]
            readers = [shard.reader() for written, _ in needed for shard in written]
            blocks = [(reader, index) for reader in readers for index in range(len(reader.shard.blocks))]
            own_bytes = sum(written.shard.size for written in parts[number][0])
            skip = first * size - int(offsets[number])
            yield TokenRange(split, number, blocks, own_bytes, skip=skip, rows=stop - first)
