"""Finds the prepared dataset or builds it, and checks it for drift. The caller decides where tasks run."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from airflow_torch.datasets.columns.lists import is_text
from airflow_torch.datasets.commit import begin_dataset, clear_leftovers, find_reusable
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.packaging.imports import importable
from airflow_torch.prepare.build import Build
from airflow_torch.prepare.chunks import Chunk
from airflow_torch.prepare.config import PrepareConfig, ReuseKeys
from airflow_torch.prepare.drift import Drift
from airflow_torch.prepare.drift_check import check_drift
from airflow_torch.prepare.encoding.fitted import column_errors
from airflow_torch.prepare.encoding.fitting import FeatureFitter
from airflow_torch.prepare.encoding.kinds.numeric import check_spells_numbers
from airflow_torch.prepare.profile import PROFILE_KEY, Profile
from airflow_torch.prepare.steps.fit import check_fittable
from airflow_torch.prepare.tasks import ChunkTask, Mapper, columns_of
from airflow_torch.prepare.text_packing import packed_feature
from airflow_torch.prepare.units import may_grow, units_of
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.functions import may_reuse
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_MOST_BLOCKS_SEARCHED = 1000


class BuiltParts(NamedTuple):
    built: int
    total: int
    reasons: list[str]  # why no more were reused


class Prepared(NamedTuple):
    dataset: Dataset
    reused: bool  # as a whole
    rows_built: int  # of the input, as is the next
    rows_reused: int
    parts: BuiltParts


def reuse_or_prepare(
    source: Dataset,
    config: PrepareConfig,
    workspace: Location,
    *,
    reuse: Any,
    code: Path | None,
    open_mapper: Callable[[], AbstractContextManager[Mapper]],
    check_stop: Callable[[], None],
    show_drift: Callable[[Drift], None],
) -> Prepared:
    """`reuse` is the operator's argument. `show_drift` is called before drift fails the task."""
    is_allowed = may_reuse(reuse, transform=config.transform and config.transform.function)
    clear_leftovers(workspace)
    _check_input(source, config)
    config, units, rows = config.with_starting_points(), units_of(source), sum(source.rows.values())

    def check(profile: Profile | None) -> None:
        if profile and config.fitted_on:
            check_drift(profile, config.fitted_on, config.max_drift, units, workspace, show_drift)

    with importable(code):
        # What nobody vouched for is stored under no key. False replaces what is stored, unless that
        # would take a look at every file.
        keys = ReuseKeys(None, None, units)
        if is_allowed or not (config.files or is_unset(reuse)):
            keys = config.reuse_keys(source, units, code, check_stop)
        key, family, units = keys
        if is_allowed and key and (found := find_reusable(workspace, key)):
            profile = found.manifest.details.get(PROFILE_KEY)
            if profile or not config.fitted_on:
                check(profile)
                return Prepared(found, True, 0, rows, BuiltParts(0, len(units), []))
        reasons: list[str] = []

        def explain(reason: str) -> None:
            log.info("%s", reason)
            reasons.append(reason)

        if not may_grow(source):
            family = None
        elif family and (name := packed_feature(config.features)):
            explain(f"Building in full: {name!r} is packed, so each row depends on all the text before it.")
            family = None
        # In this order, the tasks have stopped before a failed attempt's files are removed.
        with begin_dataset(workspace, key) as attempt, ExitStack() as stack:
            started = cache(lambda: stack.enter_context(open_mapper()))

            def mapper(task: ChunkTask, chunks: list[Chunk]) -> Iterable[Any]:
                """Spark starts only if there is work for it."""
                return started()(task, chunks)

            build = Build(
                source, units, config, attempt, mapper, explain, family=family, may_reuse=is_allowed
            )
            check(build.run())
            check_stop()
            built = [one.unit.rows for one in build.outputs if one.is_built]
            parts = BuiltParts(len(built), len(units), reasons)
            return Prepared(build.commit(), False, sum(built), rows - sum(built), parts)


def _check_input(dataset: Dataset, config: PrepareConfig) -> None:
    """Refuse what the schema shows to be wrong."""
    if empty := [split for split, rows in dataset.rows.items() if not rows]:
        raise DataError(f"Split {empty[0]!r} of {dataset.uri} has no rows. Check the task that wrote it.")
    packed_feature(config.features)
    schema = config.files.schema_after(dataset.schema) if config.files else dataset.schema
    if config.transform is None:
        try:
            check_fittable(dataset.rows, FeatureFitter(config.features, schema))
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
