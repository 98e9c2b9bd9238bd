"""What a job has made of a source, ready to be published."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.commit import PendingDataset
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import BAD_ROWS_NAME, FORMAT_VERSION, Shard, all_shards
from airflow_torch.datasets.parts import Part
from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.sources.listing import Source
from airflow_torch.spark.sources.description import name_sources
from airflow_torch.spark.sources.row_balance import ROWS_READ, count_rows_read
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WrittenShards:
    schema: pa.Schema
    shards: dict[str, list[Shard]]  # those in the dataset's own folder
    details: dict[str, Any]  # for the manifest
    parts: Sequence[Part] = ()
    rows_in_new_parts: int = 0

    @classmethod
    def of_parts(
        cls, splits: Sequence[str], parts: Sequence[Part], details: dict[str, Any], new_rows: int
    ) -> "WrittenShards":
        schema = next(part.schema for part in parts if part.rows)
        return cls(schema, {name: [] for name in splits}, details, parts, new_rows)

    @property
    def rows_built(self) -> int:
        return self.rows_in_new_parts + sum(shard.rows for shard in all_shards(self.shards))

    def commit(self, attempt: PendingDataset) -> Dataset:
        if self.parts:
            return attempt.commit_parts("parquet", self.schema, self.shards, self.parts, details=self.details)
        return attempt.commit("parquet", self.schema, self.shards, details=self.details)


def record_reading(source: Source, report: ReadReport, folder: Location) -> dict[str, Any]:
    """Keep the bad rows in the dataset's folder. Returns how the source was read, for the manifest."""
    details = {**report.details, "source": name_sources(source)}
    if (rows := count_rows_read(source, report)) is not None:
        details[ROWS_READ] = rows
    if tables := [one.snapshot.described for one in source.all_listings if one.snapshot]:
        details["tables"] = tables
    if source.is_remote:
        details["remote_source"] = True
    if bad_rows := report.bad_rows:
        (file := folder / BAD_ROWS_NAME).write_json({"version": FORMAT_VERSION, "rows": bad_rows})
        log.warning("%s bad rows are left out, and kept in %s.", f"{len(bad_rows):,}", file)
    return details
