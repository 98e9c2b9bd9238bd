"""Runs a Spark job that writes a Parquet dataset, and commits it. pyspark is imported only once it runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Protocol

from airflow_torch.datasets.commit import begin_dataset

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.spark.sources.rows import WrittenShards
    from airflow_torch.storage.location import Location


class DatasetJob(Protocol):
    @property
    def is_reusable(self) -> bool: ...

    def write(self, folder: Location) -> WrittenShards: ...


def build_dataset(
    workspace: Location,
    key: str | None,
    *,
    open_session: Callable[[], AbstractContextManager[SparkSession]],
    open_job: Callable[[SparkSession], AbstractContextManager[DatasetJob]],
    on_progress: Callable[..., None],
    check_stop: Callable[[], None],
) -> Dataset:
    """It is stored under the reuse key `key`, unless the job reads something that the key does not cover."""
    # The attempt ends after the session, so that no task writes to it once it is cleared away.
    with ExitStack() as attempts:
        with open_session() as session:
            from airflow_torch.spark.session import track_task_progress

            with track_task_progress(session, on_progress), open_job(session) as job:
                attempt = attempts.enter_context(
                    begin_dataset(workspace, key if key and job.is_reusable else None)
                )
                written = job.write(attempt.folder)
        check_stop()
        return attempt.commit("parquet", written.schema, written.shards, details=written.details)
