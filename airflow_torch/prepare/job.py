"""The steps of prepare: transform, fit on `train`, encode, commit. The caller decides where tasks run."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.columns.fields import select_schema
from airflow_torch.datasets.columns.lists import is_text
from airflow_torch.datasets.columns.packing import unpacked_schema
from airflow_torch.datasets.commit import PendingDataset, begin_dataset, clear_leftovers, find_reusable
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.packaging.imports import importable
from airflow_torch.prepare.bad_rows import (
    BadRow,
    check_bad_rows,
    check_splits_left,
    path_columns,
    record_bad_rows,
)
from airflow_torch.prepare.chunks import Chunk, plan_chunks
from airflow_torch.prepare.config import PrepareConfig
from airflow_torch.prepare.encoding.apply import apply_features
from airflow_torch.prepare.encoding.coercion import time_kinds
from airflow_torch.prepare.encoding.fitted import Fitted, column_errors, dump_features
from airflow_torch.prepare.encoding.fitting import FeatureFitter
from airflow_torch.prepare.encoding.kinds.numeric import check_spells_numbers
from airflow_torch.prepare.encoding.kinds.text import FittedText
from airflow_torch.prepare.narrowing import narrow_schema
from airflow_torch.prepare.tasks import (
    ChunkTask,
    EncodeTask,
    FitTask,
    RewriteTask,
    ShardWriter,
    TransformTask,
    WrittenShard,
    columns_of,
    pack_outputs,
)
from airflow_torch.prepare.text_packing import TokenizeTask, pack_text, packed_feature
from airflow_torch.prepare.transform import common_schema
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.functions import may_reuse
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_MOST_BLOCKS_SEARCHED = 1000

# Gives the task's result for each chunk, in order.
Mapper = Callable[[ChunkTask, list[Chunk]], Iterable[Any]]


def reuse_or_prepare(
    source: Dataset,
    config: PrepareConfig,
    workspace: Location,
    *,
    reuse: Any,
    code: Path | None,
    open_mapper: Callable[[], AbstractContextManager[Mapper]],
    check_stop: Callable[[], None],
) -> tuple[Dataset, bool]:
    """The prepared dataset, and whether it was reused. `reuse` is the operator's argument."""
    is_allowed = may_reuse(reuse, transform=config.transform and config.transform.function)
    clear_leftovers(workspace)
    _check_input(source, config)
    config = config.with_starting_points()
    with importable(code):
        # What nobody vouched for is stored under no key. False replaces what is stored, unless that
        # would take a look at every file.
        is_keyed = is_allowed or not (config.files or is_unset(reuse))
        key = config.reuse_key(source, code, check_stop) if is_keyed else None
        if is_allowed and key and (found := find_reusable(workspace, key)):
            return found, True
        # In this order, the tasks have stopped before a failed attempt's files are removed.
        with begin_dataset(workspace, key) as attempt, open_mapper() as mapper:
            return _prepare(source, config, attempt, mapper, check_stop), False


def _check_input(dataset: Dataset, config: PrepareConfig) -> None:
    """Refuse what the schema shows to be wrong."""
    if empty := [split for split, rows in dataset.rows.items() if not rows]:
        raise DataError(f"Split {empty[0]!r} of {dataset.uri} has no rows. Check the task that wrote it.")
    packed_feature(config.features)
    schema = config.files.schema_after(dataset.schema) if config.files else dataset.schema
    if config.transform is None:
        try:
            _check_fittable(dataset.rows, FeatureFitter(config.features, schema))
        except ConfigurationError:
            _explain_text_in_numeric(dataset, config)
            raise
        if config.files and (unread := config.files.columns.keys() - set(columns_of(config.features))):
            raise ConfigurationError(
                f"prefetch_files fills {sorted(unread)}, which no feature reads. "
                "Store the bytes with Image or Column, or decode them in transform."
            )


def _explain_text_in_numeric(dataset: Dataset, config: PrepareConfig) -> None:
    """The schema tells only that a column of a `Numeric` is text. The rows tell why."""
    texts = {field.name for field in dataset.schema if is_text(field.type)}
    numeric = (
        (name, c) for name, one in config.features.items() if one.kind == "numeric" for c in one.columns
    )
    for name, column in (pair for pair in numeric if pair[1] in texts):
        blocks = (reader.read(index, [column]) for reader, index in dataset.blocks())
        with column_errors(name, column):
            for block in islice(blocks, _MOST_BLOCKS_SEARCHED):
                check_spells_numbers(block.column(0))


def _prepare(
    dataset: Dataset,
    config: PrepareConfig,
    attempt: PendingDataset,
    mapper: Mapper,
    check_stop: Callable[[], None],
) -> Dataset:
    output, files = ShardWriter(attempt.folder, config.compression), config.files
    schema = unpacked_schema(dataset.schema)
    splits = {split: dataset.readers(split) for split in dataset.rows}
    fitted: dict[str, Fitted] = {}
    bad_rows: list[BadRow] = []
    if config.transform is not None:
        # Stored even when features follow: it may be slow or random, so it sees each row once.
        log.info("Applying %s to %s rows.", config.transform.name, f"{sum(dataset.rows.values()):,}")
        task: ChunkTask = TransformTask(schema, config.transform, config.features, output, files=files)
        written = _flatten(mapper(task, plan_chunks(splits, has_files=bool(files))))
        _check_rows_left(dataset.rows, written)
        schema, files = reduce(common_schema, (part.unpacked for part in written)), None
        splits = {split: [output.reader(p) for p in written if p.split == split] for split in splits}
    if config.features:
        seen = files.schema_after(schema) if files else schema
        fitter = FeatureFitter(config.features, seen)
        _check_fittable(splits, fitter)
        _fit_on_train(fitter, schema, splits.get("train", []), attempt.folder / "counts", mapper)
        fitted = fitter.fit(config.earlier)
        log.info("Encoding %s.", ", ".join(fitted))
        paths = path_columns(config.features, schema, files)
        read = [files.columns.get(c, c) if files else c for c in columns_of(config.features)]
        selected = select_schema(schema, list(dict.fromkeys([*read, *paths.values()])))
        task = EncodeTask(selected, fitted, output, paths, config.max_bad_rows, files=files)
        written, packed, bad_rows = _encode(task, plan_chunks(splits, has_files=bool(files)), mapper)
        times = time_kinds(select_schema(seen, columns_of(config.features)))
    else:
        packed = pack_outputs(_empty_batch(schema)).schema
        times = time_kinds(schema)
    if output.narrows:
        packed = narrow_schema(packed, [part.schema for part in written])
    written = _unify_schemas(written, packed, output, mapper)
    check_stop()
    shards = {split: [part.shard for part in written if part.split == split] for split in splits}
    details = {
        "input": dataset.uri,
        "transform": config.transform and config.transform.name,
        **({"transform_kwargs_digest": config.transform.kwargs_digest} if config.transform else {}),
        "compression": config.compression,
        "times": times,
        **record_bad_rows(bad_rows, attempt.folder),
        **{key: found for key, found in dataset.manifest.details.items() if key == "tables"},
    }
    return attempt.commit("arrow", written[0].schema, shards, features=dump_features(fitted), details=details)


def _encode(
    task: EncodeTask, chunks: list[Chunk], mapper: Mapper
) -> tuple[list[WrittenShard], pa.Schema, list[BadRow]]:
    """The shards, their schema before any narrowing, and the rows that were set aside."""
    name, text = next(iter(task.features.items()))
    if isinstance(text, FittedText) and text.pack:
        tokenize = TokenizeTask(task.schema, name, text.unpacked(), task.output)
        written = pack_text(tokenize, text.pack, chunks, mapper)
        return written, written[0].schema, []
    written, bad_rows = [], []
    for shards, bad in mapper(task, chunks):
        written += shards
        bad_rows += bad
        check_bad_rows(bad_rows, task.max_bad_rows)
    check_splits_left({part.split for part in written}, bad_rows)
    return written, apply_features(task.features, _empty_batch(written[0].unpacked)).schema, bad_rows


def _fit_on_train(
    fitter: FeatureFitter, schema: pa.Schema, train: list[ShardReader], folder: Location, mapper: Mapper
) -> None:
    chunks = plan_chunks({"train": train})

    def read_train() -> None:
        if columns := fitter.columns:
            log.info("Fitting on %d columns of 'train'.", len(columns))
            fitter.merge(
                mapper(FitTask(select_schema(schema, columns), fitter.copy_for_task(), folder), chunks)
            )

    read_train()
    fitter.start_recount()
    read_train()


def _unify_schemas(
    written: list[WrittenShard], schema: pa.Schema, output: ShardWriter, mapper: Mapper
) -> list[WrittenShard]:
    odd = {
        number: Chunk.of_shard(part.split, number, output.reader(part))
        for number, part in enumerate(written)
        if not part.schema.equals(schema, check_metadata=True)
    }
    if not odd:
        return written
    rewritten = dict(zip(odd, mapper(RewriteTask(schema, output), list(odd.values())), strict=True))
    return _flatten(rewritten.get(number, [part]) for number, part in enumerate(written))


def _check_fittable(splits: Mapping[str, Any], fitter: FeatureFitter) -> None:
    if fitter.columns and "train" not in splits:
        raise ConfigurationError(
            f"Features are fitted on the split 'train', and the dataset has only {list(splits)}. "
            "Name one split 'train'."
        )


def _check_rows_left(before: Mapping[str, int], written: list[WrittenShard]) -> None:
    filled = {part.split for part in written}
    for split, rows in before.items():
        if split not in filled:
            raise DataError(
                f"The transform left split {split!r} empty: it returned none of its {rows:,} rows. "
                "Loosen its filter, or leave that split out."
            )


def _flatten(results: Iterable[list[WrittenShard]]) -> list[WrittenShard]:
    return list(chain.from_iterable(results))


def _empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], names=schema.names)
