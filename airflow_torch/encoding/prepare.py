"""The steps of prepare: transform, fit on `train`, encode, commit. The caller decides where tasks run."""

import copy
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from itertools import chain
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.commit import Attempt
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.encoding.fitted import Fitted, dump_features
from airflow_torch.encoding.fitting import Tally
from airflow_torch.encoding.packing import unpacked_schema
from airflow_torch.encoding.recipe import Recipe
from airflow_torch.encoding.runs import Run, plan_runs
from airflow_torch.encoding.tasks import (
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
from airflow_torch.encoding.transform import common_schema
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

# Gives the task's result for each run, in order.
Mapper = Callable[[Task, list[Run]], Iterable[Any]]


def check_input(dataset: Dataset, recipe: Recipe) -> None:
    """Refuse what can be refused without reading a row."""
    if empty := [split for split, rows in dataset.rows.items() if not rows]:
        raise DataError(f"Split {empty[0]!r} of {dataset.uri} has no rows. Check the task that wrote it.")
    if recipe.transform is None:
        _check_fittable(dataset.rows, Tally(recipe.features, dataset.schema))


def prepare(
    dataset: Dataset, recipe: Recipe, attempt: Attempt, mapper: Mapper, check_stop: Callable[[], None]
) -> Dataset:
    output = Output(attempt.folder, recipe.compression)
    schema = unpacked_schema(dataset.schema)
    splits = {split: dataset.readers(split) for split in dataset.rows}
    fitted: dict[str, Fitted] = {}
    if recipe.transform is not None:
        # Stored even when features follow: it may be slow or random, so it sees each row once.
        log.info("Applying %s to %s rows.", recipe.transform.name, f"{sum(dataset.rows.values()):,}")
        task: Task = CallTransform(schema, recipe.transform, recipe.features, output)
        written = _gather(mapper(task, plan_runs(splits)))
        _check_rows_left(dataset.rows, written)
        schema = reduce(common_schema, (part.unpacked for part in written))
        splits = {split: [_reader(output, p) for p in written if p.split == split] for split in splits}
    if recipe.features:
        tally = Tally(recipe.features, schema)
        _check_fittable(splits, tally)
        fitted = _fit(tally, schema, splits.get("train", []), attempt.folder / "counts", mapper)
        log.info("Encoding %s.", ", ".join(fitted))
        task = Encode(_select(schema, columns_of(recipe.features)), fitted, output)
        written = _gather(mapper(task, plan_runs(splits)))
    else:
        packed = pack_outputs(pa.RecordBatch.from_pylist([], schema)).schema
        written = _in_one_schema(written, packed, output, mapper)
    check_stop()
    shards = {split: [part.shard for part in written if part.split == split] for split in splits}
    details = {
        "input": dataset.uri,
        "transform": recipe.transform and recipe.transform.name,
        "compression": recipe.compression,
    }
    return attempt.commit("arrow", written[0].schema, shards, features=dump_features(fitted), details=details)


def _fit(
    tally: Tally, schema: pa.Schema, train: list[ShardReader], folder: Location, mapper: Mapper
) -> dict[str, Fitted]:
    def count(empty: Tally) -> None:
        if empty.columns:
            log.info("Fitting on %d columns of 'train'.", len(empty.columns))
            tally.merge(mapper(Fit(_select(schema, empty.columns), empty, folder), runs))

    runs = plan_runs({"train": train})
    count(copy.deepcopy(tally))
    count(tally.start_recount())
    return tally.fitted()


def _in_one_schema(
    written: list[Written], schema: pa.Schema, output: Output, mapper: Mapper
) -> list[Written]:
    odd = {
        number: Run.of_shard(part.split, number, _reader(output, part))
        for number, part in enumerate(written)
        if part.schema != schema
    }
    if not odd:
        return written
    rewritten = dict(zip(odd, mapper(Rewrite(schema, output), list(odd.values())), strict=True))
    return _gather(rewritten.get(number, [part]) for number, part in enumerate(written))


def _check_fittable(splits: Mapping[str, Any], tally: Tally) -> None:
    if tally.columns and "train" not in splits:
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


def _select(schema: pa.Schema, names: list[str]) -> pa.Schema:
    return pa.schema(map(schema.field, names))
