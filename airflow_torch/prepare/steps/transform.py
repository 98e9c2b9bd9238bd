"""Applies the user's transform: for the features to read, or as the dataset itself."""

import logging
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import groupby

import pyarrow as pa

from airflow_torch.datasets.columns.fields import select_schema
from airflow_torch.datasets.columns.packing import unpacked_schema
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import DataError
from airflow_torch.prepare.chunks import plan_chunks
from airflow_torch.prepare.output import StoredSchema, UnitOutput
from airflow_torch.prepare.steps.work import Work
from airflow_torch.prepare.tasks import TransformTask, WrittenShard, columns_of, pack_outputs
from airflow_torch.prepare.transform import common_schema

log = logging.getLogger(__name__)


class FeatureRows:
    """The rows that the features read: the input's, or what the transform makes of them."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._transformed: dict[UnitOutput, list[WrittenShard]] = {}
        self.schema = unpacked_schema(work.source.schema)
        self.files = None if work.config.transform else work.config.files  # or it has fetched them already
        if work.config.transform:
            self._transformed.update(_transform(work, work.unstored()))
            self.schema = transformed_schema(work)
            self._drop_retyped()

    @property
    def with_files(self) -> pa.Schema:
        return self.files.schema_after(self.schema) if self.files else self.schema

    @property
    def columns(self) -> pa.Schema:
        """Those that a feature reads."""
        return select_schema(self.with_files, columns_of(self._work.config.features))

    def readers(self, outputs: list[UnitOutput]) -> list[dict[str, list[ShardReader]]]:
        if not self._work.config.transform:
            return [one.unit.splits for one in outputs]
        self._transformed.update(
            _transform(self._work, [one for one in outputs if one not in self._transformed])
        )
        return [
            {split: [w.reader() for w in self._transformed[one] if w.split == split] for split in one.rows}
            for one in outputs
        ]

    def _drop_retyped(self) -> None:
        """Keep the parts whose features read the types that the transform's results have now."""
        retyped = [one for one in self._work.outputs if one.part and one.seen != self.schema]
        for output in retyped:
            output.part, output.seen = None, self.schema
        self._work.store.find(retyped, UnitOutput.has_types_of)
        if count := sum(one.part is None for one in retyped):
            self._work.explain(f"The transform's types have changed, so {count} parts are built again.")


def store_transformed(work: Work) -> pa.Schema:
    """Without features. Returns the stored schema."""
    schema = StoredSchema(lambda produced: pack_outputs(empty_batch(produced)).schema, work.writer)
    schema.add(one for one in work.outputs if one.part)
    for output, written in _transform(work, work.unstored()):
        work.finish(output, written, schema)
    return schema.common()


def transformed_schema(work: Work) -> pa.Schema:
    for split, rows in work.source.rows.items():
        if not any(one.rows.get(split) for one in work.outputs):
            raise DataError(
                f"The transform left split {split!r} empty: it returned none of its {rows:,} rows. "
                "Loosen its filter, or leave that split out."
            )
    return reduce(common_schema, (one.produced for one in work.outputs if one.produced is not None))


def _transform(work: Work, outputs: list[UnitOutput]) -> Iterator[tuple[UnitOutput, list[WrittenShard]]]:
    """Its results are stored even when features follow: it may be slow or random."""
    config = work.config
    if not (outputs and config.transform):
        return
    rows = sum(one.unit.rows for one in outputs)
    log.info("Applying %s to %s rows.", config.transform.name, f"{rows:,}")
    schema = unpacked_schema(work.source.schema)
    task = TransformTask(schema, config.transform, config.features, work.writer, files=config.files)
    chunks = plan_chunks(*(one.unit.splits for one in outputs), has_files=bool(config.files))
    if not config.features:
        work.place(chunks, outputs)
    for output, results in work.by_unit(task, chunks, outputs):
        written = [shard for _, shards in results for shard in shards]
        output.rows = _rows_by_split(written)
        output.produced = reduce(common_schema, (one.unpacked for one in written)) if written else None
        yield output, written


def _rows_by_split(written: Iterable[WrittenShard]) -> dict[str, int]:
    return {split: sum(w.shard.rows for w in some) for split, some in groupby(written, lambda w: w.split)}


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], names=schema.names)
