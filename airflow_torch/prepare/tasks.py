"""The work of one task on one chunk. Each is a picklable callable, for Spark and the local pool alike."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from airflow_torch.datasets.columns.fields import has_field, prefix_errors, select
from airflow_torch.datasets.columns.packing import check_names, pack
from airflow_torch.datasets.columns.vectors import as_lists, is_vector, slice_for_vectors
from airflow_torch.datasets.manifest import Shard
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.datasets.writer import IF_WORTH_IT, write_shard
from airflow_torch.prepare.bad_rows import PATH_ALIAS, BadRow, RowEncoder, path_columns
from airflow_torch.prepare.chunks import Chunk
from airflow_torch.prepare.encoding.fitted import FeatureConfig, Fitted
from airflow_torch.prepare.encoding.fitting import FeatureFitter
from airflow_torch.prepare.files import FileColumns
from airflow_torch.prepare.narrowing import Narrower
from airflow_torch.prepare.profile import Survey
from airflow_torch.prepare.transform import Transform, common_schema, conform, output_title
from airflow_torch.storage.disk_full import explain_disk_full
from airflow_torch.storage.location import Location

# Bytes in memory. A chunk that gives more, such as one giant row group, is written as several shards.
SHARD_BYTES = 256 << 20


class WrittenShard(NamedTuple):
    split: str
    shard: Shard
    schema: pa.Schema
    unpacked: pa.Schema  # before packing, which gives a type to a column that has no values yet
    folder: Location

    def reader(self) -> ShardReader:
        return ShardReader(self.folder, self.shard, "arrow", self.schema)


@dataclass(frozen=True)
class ShardWriter:
    folder: Location
    compression: str  # as the operator takes it

    @property
    def codec(self) -> str | None:
        """Unpacking costs the loader more than a local disk does, and less than a network."""
        if self.compression == "auto":
            return None if self.folder.is_local else IF_WORTH_IT
        return None if self.compression == "none" else self.compression

    @property
    def narrows(self) -> bool:
        return self.compression != "none"

    def write_packed(
        self,
        chunk: Chunk,
        batches: Iterable[pa.RecordBatch],
        encode: Callable[[pa.RecordBatch], pa.RecordBatch],
    ) -> list[WrittenShard]:
        narrow = Narrower()
        return self.write(chunk, batches, (lambda batch: narrow(encode(batch))) if self.narrows else encode)

    def write(
        self,
        chunk: Chunk,
        batches: Iterable[pa.RecordBatch],
        encode: Callable[[pa.RecordBatch], pa.RecordBatch],
    ) -> list[WrittenShard]:
        written, folder = [], chunk.folder or self.folder
        for (_, schema, unpacked), group in groupby(_by_shard(batches, encode), lambda pair: pair[0]):
            encoded = (batch for _, batch in group)
            shard = write_shard(
                folder, chunk.split, chunk.number, encoded, kind="arrow", compression=self.codec
            )
            if shard is not None:
                written.append(WrittenShard(chunk.split, shard, schema, unpacked, folder))
        return written


def _by_shard(
    batches: Iterable[pa.RecordBatch], encode: Callable[[pa.RecordBatch], pa.RecordBatch]
) -> Iterator[tuple[tuple[int, pa.Schema, pa.Schema], pa.RecordBatch]]:
    size = 0
    for batch in batches:
        encoded = encode(batch)
        yield (size // SHARD_BYTES, encoded.schema, batch.schema), encoded
        size += encoded.nbytes


@dataclass(frozen=True)
class ChunkTask:
    """Reads the columns of `schema`, in its types, and then the files that they point to."""

    stage: ClassVar[str]  # as the tab names it

    schema: pa.Schema
    files: FileColumns | None = field(default=None, kw_only=True)

    @property
    def is_tokenizing(self) -> bool:
        """Whether a tokenizer does most of the work, on threads of its own."""
        return False

    def __call__(self, chunk: Chunk, check_stop: Callable[[], None] = lambda: None) -> Any:
        def batches() -> Iterator[pa.RecordBatch]:
            for batch in self._batches(chunk):
                check_stop()
                yield batch

        return self._work(chunk, batches())

    def _batches(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        batches = self._stored_batches(chunk)
        return self.files.with_files(batches) if self.files else batches

    def _stored_batches(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        return (conform(batch, self.schema) for batch in chunk.batches(self.schema.names))

    def _work(self, chunk: Chunk, batches: Iterator[pa.RecordBatch]) -> Any:
        raise NotImplementedError


# Gives the task's result for each chunk, in order.
Mapper = Callable[[ChunkTask, list[Chunk]], Iterable[Any]]


@dataclass(frozen=True)
class FitTask(ChunkTask):
    stage = "Fitting the features"

    empty: FeatureFitter
    folder: Location

    def _work(self, chunk: Chunk, batches: Iterator[pa.RecordBatch]) -> FeatureFitter:
        is_held_out = chunk.split != "train"
        fitter = self.empty.copy_for_task(held_out=is_held_out)
        with prefix_errors(f"Split {chunk.split!r}") if is_held_out else nullcontext():
            for batch in slice_for_vectors(batches):
                fitter.add(batch)
        with explain_disk_full(self.folder):
            fitter.spill(self.folder)
        return fitter


@dataclass(frozen=True)
class EncodeTask(ChunkTask):
    stage = "Encoding"

    features: Mapping[str, Fitted]
    output: ShardWriter
    paths: Mapping[str, str]  # by feature, the column that names its pictures
    max_bad_rows: int
    survey: Survey  # empty

    @property
    def is_tokenizing(self) -> bool:
        kinds = {fitted.kind for fitted in self.features.values()}
        return "text" in kinds and "image" not in kinds

    def _stored_batches(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        for batch in super()._stored_batches(chunk):
            for name, column in self.paths.items():
                batch = batch.append_column(PATH_ALIAS.format(name), batch[column])
            yield batch

    def _work(
        self, chunk: Chunk, batches: Iterator[pa.RecordBatch]
    ) -> tuple[list[WrittenShard], list[BadRow], Survey]:
        first_row = chunk.first_row + (chunk.part.start if chunk.part else 0)
        encoder = RowEncoder(self.features, chunk.split, first_row, self.max_bad_rows)
        survey = self.survey.merged([])
        with prefix_errors(f"Split {chunk.split!r}"):
            written = self.output.write_packed(chunk, survey.watch(slice_for_vectors(batches)), encoder)
        return written, encoder.bad_rows, survey


@dataclass(frozen=True)
class RewriteTask(ChunkTask):
    """Stores a shard again, in the types that the other shards turned out to need."""

    stage = "Widening types"

    output: ShardWriter

    def _work(self, chunk: Chunk, batches: Iterator[pa.RecordBatch]) -> list[WrittenShard]:
        # Anew, because schemas that differ only in their metadata count as equal.
        return self.output.write(chunk, batches, lambda b: pa.record_batch(b.columns, schema=self.schema))


@dataclass(frozen=True)
class TransformTask(ChunkTask):
    """Stores the transform's results: packed, or as they are if `features` are to follow."""

    stage = "Applying the transform"

    transform: Transform
    features: Mapping[str, FeatureConfig]
    output: ShardWriter

    def _batches(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        return self.transform.map_batches(super()._batches(chunk))

    def _work(self, chunk: Chunk, batches: Iterator[pa.RecordBatch]) -> list[WrittenShard]:
        results = (batch for batch in batches if batch.num_rows)
        if self.features:
            return self.output.write(chunk, self._widen_types(results), lambda batch: batch)
        dense = map(_with_dense_vectors, slice_for_vectors(results))
        return self.output.write_packed(chunk, self._widen_types(dense), pack_outputs)

    def _widen_types(self, results: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        schema = None
        for result in results:
            if self.features:
                if schema is None:
                    FeatureFitter(self.features, result.schema)  # a misspelt column fails on the first batch
                wanted = [*columns_of(self.features), *path_columns(self.features, result.schema).values()]
                result = select(result, [c for c in dict.fromkeys(wanted) if has_field(result.schema, c)])
            schema = result.schema if schema is None else common_schema(schema, result.schema)
            yield conform(result, schema)


def _with_dense_vectors(batch: pa.RecordBatch) -> pa.RecordBatch:
    for index, output in enumerate(batch.schema):
        if is_vector(output.type):
            with prefix_errors(output_title(output.name)):
                batch = batch.set_column(index, output.name, as_lists(batch.column(index)))
    return batch


def columns_of(features: Mapping[str, FeatureConfig]) -> list[str]:
    return list(dict.fromkeys(column for feature in features.values() for column in feature.columns))


def pack_outputs(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = {}
    for name, values in zip(batch.schema.names, batch.columns, strict=True):
        with prefix_errors(output_title(name)):
            columns[name] = pack(values)
    packed = pa.RecordBatch.from_pydict(columns)
    check_names(packed.schema)
    return packed
