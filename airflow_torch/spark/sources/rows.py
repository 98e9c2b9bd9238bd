"""Reads a source and applies the user's `refine`, for the jobs that write a dataset from it."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from airflow_torch.datasets.manifest import BAD_ROWS_NAME, FORMAT_VERSION, Shard
from airflow_torch.errors import AirflowTorchError, ConfigurationError, UserCodeError
from airflow_torch.packaging.imports import importable, is_user_module
from airflow_torch.settings.arguments import suggest
from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.sources.listing import Source
from airflow_torch.spark.artifacts import ship_package, ship_udfs_by_value
from airflow_torch.spark.errors import SPARK_ERRORS, error_messages
from airflow_torch.spark.sources.config import SourceConfig
from airflow_torch.spark.sources.dependencies import check_file_names, find_other_input, tag_as_source
from airflow_torch.spark.sources.reading import read_source
from airflow_torch.spark.sources.task_frames import METADATA
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)


class NoMetadataError(UserCodeError):
    """Only Spark's own readers have the hidden column `_metadata`, and lose it in a union."""


@dataclass(frozen=True)
class WrittenShards:
    schema: pa.Schema
    shards: dict[str, list[Shard]]
    details: dict[str, Any]  # for the manifest


@dataclass(frozen=True)
class SourceFrames:
    frames: dict[str | None, DataFrame]
    config: SourceConfig
    report: ReadReport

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
        source, details = self.config.source, dict(self.report.details)
        if tables := [one.snapshot.described for one in source.all_listings if one.snapshot]:
            details["tables"] = tables
        if source.is_remote:
            details["remote_source"] = True
        if bad_rows := self.report.bad_rows:
            (file := folder / BAD_ROWS_NAME).write_json({"version": FORMAT_VERSION, "rows": bad_rows})
            log.warning("%s bad rows are left out, and kept in %s.", f"{len(bad_rows):,}", file)
        return details


@contextmanager
def open_source_frames(
    session: SparkSession, config: SourceConfig, *, ordered: bool
) -> Iterator[SourceFrames]:
    """The frames, to be used inside the block, under the settings in `READ_CONF`."""
    with (
        importable(config.code),
        ship_udfs_by_value(session, config.code) if config.refine else nullcontext(),
    ):
        ship_package(session)
        source = replace(config.source, is_filtered=config.refine is not None)
        try:
            rows = _read_and_refine(session, config, source, ordered)
        except NoMetadataError:
            # Only on demand: a column that refine does not know of would spoil its dropDuplicates.
            rows = _read_and_refine(session, config, replace(source, has_metadata=True), ordered)
        yield rows


def _read_and_refine(
    session: SparkSession, config: SourceConfig, source: Source, ordered: bool
) -> SourceFrames:
    report = ReadReport()
    frames = read_source(session, source, ordered=ordered, report=report)
    if config.has_expressions and source.listings:  # a table keeps its own name
        frames = {split: tag_as_source(frame) for split, frame in frames.items()}
    if (refine := config.refine) is not None:
        frames = {split: _apply_refine(refine, one, config.refine_kwargs) for split, one in frames.items()}
        for frame in frames.values():
            check_file_names(frame)
    if source.has_metadata:
        frames = {split: frame.drop(METADATA) for split, frame in frames.items()}
    return SourceFrames(frames, config, report)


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
