"""Reads a source and applies the user's `refine`, for the jobs that write a dataset from it."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from airflow_torch.errors import AirflowTorchError, ConfigurationError, UserCodeError
from airflow_torch.packaging.imports import importable, is_user_module
from airflow_torch.settings.arguments import suggest
from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.spark.artifacts import ship_package, ship_udfs_by_value
from airflow_torch.spark.errors import SPARK_ERRORS, error_messages
from airflow_torch.spark.sources.config import SourceConfig
from airflow_torch.spark.sources.dependencies import check_file_names, find_other_input, tag_as_source
from airflow_torch.spark.sources.reading import FileNumbers, SourceReader
from airflow_torch.spark.sources.row_by_row import (
    hide_number,
    reveal_number,
    watch_queries,
    why_not_row_by_row,
)
from airflow_torch.spark.sources.task_frames import METADATA, ReadContext
from airflow_torch.spark.sources.written import record_reading
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)


class NoMetadataError(UserCodeError):
    """Only Spark's own readers have the hidden column `_metadata`, and lose it in a union."""


@dataclass(frozen=True)
class SourceFrames:
    frames: dict[str | None, DataFrame]
    config: SourceConfig
    report: ReadReport
    why_unnumbered: str | None = None  # where NUMBER was asked for, and the frames lack it

    def is_covered_by_reuse_key(self, result: DataFrame) -> bool:
        """Whether the reuse key covers all that Spark reads for `result`, which is made from the frames."""
        config = self.config
        if not config.has_expressions:
            return True
        sql, sources_count = "\n".join(config.sql_texts), config.source_version is None
        if other := find_other_input(result, sql, sources_count=sources_count):
            log.info("This dataset is built every time, since Spark's plan reads %s.", other)
        return other is None

    def record(self, folder: Location) -> dict[str, Any]:
        """Keep the bad rows in the dataset's folder. Returns how the source was read, for the manifest."""
        return record_reading(self.config.source, self.report, folder)


class SourceRows:
    """Each of its methods calls `refine` anew."""

    def __init__(self, session: SparkSession, config: SourceConfig, ordered: bool) -> None:
        self._session, self._config, self._ordered = session, config, ordered
        self.report = ReadReport()
        source = replace(config.source, is_filtered=config.refine is not None)
        self._reader = SourceReader(ReadContext(session, source, self.report, ordered))
        self._has_metadata = False
        self._has_queried: Callable[[], bool] = lambda: False  # in refine's last call

    def describe_columns(self) -> list[object]:
        """Those that `refine` gets."""
        return [frame.dtypes for frame in self._reader.frames().values()]

    def whole(self) -> SourceFrames:
        self._has_metadata = False
        return SourceFrames(self._refine(None), self._config, self.report)

    def numbered(self, numbers: FileNumbers, predicates: Sequence[str]) -> SourceFrames:
        """The rows of these files, with NUMBER. Where a row may depend on others, those of all files."""
        config, why = self._config, None
        if not config.has_expressions:
            return SourceFrames(self._reader.frames(numbers), config, self.report)
        try:
            frames = self._refine(numbers)
        except AirflowTorchError:
            if not self._has_queried() and not self._has_metadata:
                raise
            frames, why = {}, "refine fails on a part of the files"
        if self._has_queried():
            why = "refine runs a query of its own, such as first() or count()"
        revealed = {}
        for split, frame in frames.items():
            if why := why or why_not_row_by_row(frame, predicates, ordered=self._ordered):
                break
            if (numbered := reveal_number(frame)) is None:
                why = "refine passes the rows through an alias or a view, which hides their files"
                break
            revealed[split] = numbered
        if not why:
            return SourceFrames(revealed, config, self.report)
        listed = sum(len(one.files or ()) for one in config.source.all_listings)
        has_all = sum(map(len, numbers.values())) == listed
        # Hiding the number has cut off Spark's own _metadata.
        if frames and has_all and not self._has_metadata and METADATA not in "".join(predicates):
            return SourceFrames(frames, config, self.report, why)
        return replace(self.whole(), why_unnumbered=why)

    def _refine(self, numbers: FileNumbers | None) -> dict[str | None, DataFrame]:
        config = self._config
        frames = self._reader.frames(numbers, has_metadata=self._has_metadata)
        if config.has_expressions and config.source.listings:  # a table keeps its own name
            frames = {split: tag_as_source(frame) for split, frame in frames.items()}
        if numbers is not None:
            frames = {split: hide_number(frame) for split, frame in frames.items()}
        if (refine := config.refine) is None:
            return frames
        try:
            with watch_queries(self._session) as self._has_queried:
                frames = {
                    split: _apply_refine(refine, one, config.refine_kwargs) for split, one in frames.items()
                }
        except NoMetadataError:
            if self._has_metadata:
                raise
            # Only on demand: a column that refine does not know of would spoil its dropDuplicates.
            self._has_metadata = True
            return self._refine(numbers)
        for frame in frames.values():
            check_file_names(frame)
        return {split: one.drop(METADATA) if self._has_metadata else one for split, one in frames.items()}


@contextmanager
def open_source_rows(session: SparkSession, config: SourceConfig, *, ordered: bool) -> Iterator[SourceRows]:
    """To be used inside the block, under the settings in `READ_CONF`."""
    with (
        importable(config.code),
        ship_udfs_by_value(session, config.code) if config.refine else nullcontext(),
    ):
        ship_package(session)
        yield SourceRows(session, config, ordered)


@contextmanager
def open_source_frames(
    session: SparkSession, config: SourceConfig, *, ordered: bool
) -> Iterator[SourceFrames]:
    with open_source_rows(session, config, ordered=ordered) as rows:
        yield rows.whole()


def _apply_refine(refine: Callable[..., Any], frame: DataFrame, kwargs: Mapping[str, Any]) -> DataFrame:
    try:
        refined = refine(frame, **kwargs)
        if isinstance(refined, DataFrame):
            _ = refined.schema  # Spark Connect finds a wrong column only now
    except AirflowTorchError:
        raise
    except Exception as error:
        kind = NoMetadataError if METADATA in str(error).partition(";\n")[0] else UserCodeError
        raise kind(_describe_failure(error)) from None
    if not isinstance(refined, DataFrame):
        raise ConfigurationError(f"refine must return a Spark DataFrame, not a {type(refined).__name__}.")
    return refined


def _describe_failure(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    own = (step for step in frames if is_user_module(str(step[0].f_globals.get("__name__"))))
    message = error_messages(error) if isinstance(error, SPARK_ERRORS) else str(error)
    # Spark offers the nearest names for rows["idd"], but not for rows.idd.
    if isinstance(error, AttributeError) and isinstance(error.obj, DataFrame):
        message += f" It is no column either. {suggest(str(error.name), error.obj.columns)}"
    where = "".join(traceback.StackSummary.extract(own).format())
    return f"refine raised {type(error).__name__}: {message}\n{where}".rstrip()
