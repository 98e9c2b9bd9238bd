"""The steps of prepare: transform, fit on `train`, encode, commit. The caller decides where tasks run."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.columns.fields import select_schema
from airflow_torch.datasets.columns.packing import unpacked_schema
from airflow_torch.datasets.columns.values import is_text
from airflow_torch.datasets.commit import Attempt
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.chunks import Chunk, plan_runs
from airflow_torch.prepare.config import PrepareConfig
from airflow_torch.prepare.encoding.apply import apply_features
from airflow_torch.prepare.encoding.coercion import time_kinds
from airflow_torch.prepare.encoding.fitted import Fitted, column_errors, dump_features
from airflow_torch.prepare.encoding.fitting import FeatureFitter
from airflow_torch.prepare.encoding.kinds.numeric import check_spells_numbers
from airflow_torch.prepare.narrowing import narrow_schema
from airflow_torch.prepare.tasks import (
    CallTransform,
    Encode,
    Fit,
    Output,
    Rewrite,
    Task,
    Written,
    columns_of,
    pack_outputs,
)
from airflow_torch.prepare.transform import common_schema
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_MOST_BLOCKS_SEARCHED = 1000

# Gives the task's result for each run, in order.
Mapper = Callable[[Task, list[Chunk]], Iterable[Any]]


def check_input(dataset: Dataset, recipe: PrepareConfig) -> None:
    """Refuse what the schema shows to be wrong."""
    if empty := [split for split, rows in dataset.rows.items() if not rows]:
        raise DataError(f"Split {empty[0]!r} of {dataset.uri} has no rows. Check the task that wrote it.")
    schema = recipe.files.schema_after(dataset.schema) if recipe.files else dataset.schema
    if recipe.transform is None:
        try:
            _check_fittable(dataset.rows, FeatureFitter(recipe.features, schema))
        except ConfigurationError:
            _name_text_among_numbers(dataset, recipe)
            raise
        if recipe.files and (unread := recipe.files.columns.keys() - set(columns_of(recipe.features))):
            raise ConfigurationError(
                f"prefetch_files fills {sorted(unread)}, which no feature reads. "
                "Store the bytes with Column, or decode them in transform."
            )


def _name_text_among_numbers(dataset: Dataset, recipe: PrepareConfig) -> None:
    """The schema tells only that a column of a `Numeric` is text. The rows tell why."""
    texts = {field.name for field in dataset.schema if is_text(field.type)}
    numeric = (
        (name, c) for name, one in recipe.features.items() if one.kind == "numeric" for c in one.columns
    )
    for name, column in (pair for pair in numeric if pair[1] in texts):
        readers = (reader for split in dataset.rows for reader in dataset.readers(split))
        blocks = (reader.read(at, [column]) for reader in readers for at in range(len(reader.shard.blocks)))
        with column_errors(name, column):
            for block in islice(blocks, _MOST_BLOCKS_SEARCHED):
                check_spells_numbers(block.column(0))


def prepare(
    dataset: Dataset, recipe: PrepareConfig, attempt: Attempt, mapper: Mapper, check_stop: Callable[[], None]
) -> Dataset:
    output, files = Output(attempt.folder, recipe.compression), recipe.files
    schema = unpacked_schema(dataset.schema)
    splits = {split: dataset.readers(split) for split in dataset.rows}
    fitted: dict[str, Fitted] = {}
    if recipe.transform is not None:
        # Stored even when features follow: it may be slow or random, so it sees each row once.
        log.info("Applying %s to %s rows.", recipe.transform.name, f"{sum(dataset.rows.values()):,}")
        task: Task = CallTransform(schema, recipe.transform, recipe.features, output, files=files)
        written = _gather(mapper(task, plan_runs(splits, has_files=bool(files))))
        _check_rows_left(dataset.rows, written)
        schema, files = reduce(common_schema, (part.unpacked for part in written)), None
        splits = {split: [_reader(output, p) for p in written if p.split == split] for split in splits}
    if recipe.features:
        seen = files.schema_after(schema) if files else schema
        fitter = FeatureFitter(recipe.features, seen)
        _check_fittable(splits, fitter)
        _count(fitter, schema, splits.get("train", []), attempt.folder / "counts", mapper)
        fitted = fitter.fit(recipe.earlier)
        log.info("Encoding %s.", ", ".join(fitted))
        read = dict.fromkeys(files.columns.get(c, c) if files else c for c in columns_of(recipe.features))
        task = Encode(select_schema(schema, list(read)), fitted, output, files=files)
        written = _gather(mapper(task, plan_runs(splits, has_files=bool(files))))
        packed = apply_features(fitted, _no_rows(written[0].unpacked)).schema
        times = time_kinds(select_schema(seen, columns_of(recipe.features)))
    else:
        packed = pack_outputs(_no_rows(schema)).schema
        times = time_kinds(schema)
    if output.narrows:
        packed = narrow_schema(packed, [part.schema for part in written])
    written = _in_one_schema(written, packed, output, mapper)
    check_stop()
    shards = {split: [part.shard for part in written if part.split == split] for split in splits}
    details = {
        "input": dataset.uri,
        "transform": recipe.transform and recipe.transform.name,
        **({"transform_kwargs_digest": recipe.transform.kwargs_digest} if recipe.transform else {}),
        "compression": recipe.compression,
        "times": times,
        **{key: found for key, found in dataset.manifest.details.items() if key == "tables"},
    }
    return attempt.commit("arrow", written[0].schema, shards, features=dump_features(fitted), details=details)


def _count(
    fitter: FeatureFitter, schema: pa.Schema, train: list[ShardReader], folder: Location, mapper: Mapper
) -> None:
    runs = plan_runs({"train": train})

    def read_train() -> None:
        if columns := fitter.columns:
            log.info("Fitting on %d columns of 'train'.", len(columns))
            fitter.merge(mapper(Fit(select_schema(schema, columns), fitter.copy_for_task(), folder), runs))

    read_train()
    fitter.start_recount()
    read_train()


def _in_one_schema(
    written: list[Written], schema: pa.Schema, output: Output, mapper: Mapper
) -> list[Written]:
    odd = {
        number: Chunk.of_shard(part.split, number, _reader(output, part))
        for number, part in enumerate(written)
        if not part.schema.equals(schema, check_metadata=True)
    }
    if not odd:
        return written
    rewritten = dict(zip(odd, mapper(Rewrite(schema, output), list(odd.values())), strict=True))
    return _gather(rewritten.get(number, [part]) for number, part in enumerate(written))


def _check_fittable(splits: Mapping[str, Any], fitter: FeatureFitter) -> None:
    if fitter.columns and "train" not in splits:
        raise ConfigurationError(
            f"Features are fitted on the split 'train', and the dataset has only {list(splits)}. "
            "Name one split 'train'."
        )


def _check_rows_left(before: Mapping[str, int], written: list[Written]) -> None:
    filled = {part.split for part in written}
    for split, rows in before.items():
        if split not in filled:
            raise DataError(
                f"The transform left split {split!r} empty: it returned none of its {rows:,} rows. "
                "Loosen its filter, or leave that split out."
            )


def _gather(results: Iterable[list[Written]]) -> list[Written]:
    return list(chain.from_iterable(results))


def _reader(output: Output, part: Written) -> ShardReader:
    return ShardReader(output.folder, part.shard, "arrow", part.schema)


def _no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], names=schema.names)
