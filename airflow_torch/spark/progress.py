"""Reports how many tasks of a session's running stages are done."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pyspark.sql import SparkSession

from airflow_torch.spark.internals import is_connect

_POLL_SECONDS = 1.5


@contextmanager
def track_task_progress(session: SparkSession, advance: Callable[[int, int], None]) -> Iterator[None]:
    """`advance(done, total)` may be called from another thread."""

    def on_progress(stages: Any = None, **_: Any) -> None:
        if running := [stage for stage in stages or () if not stage.done]:
            advance(sum(s.num_completed_tasks for s in running), sum(s.num_tasks for s in running))

    if is_connect(session):
        handler: Any = on_progress
        session.registerProgressHandler(handler)
        try:
            yield
        finally:
            session.removeProgressHandler(handler)
        return
    ended = threading.Event()
    poller = threading.Thread(target=_poll, args=(session, advance, ended), daemon=True)
    poller.start()
    try:
        yield
    finally:
        ended.set()


def _poll(session: SparkSession, advance: Callable[[int, int], None], ended: threading.Event) -> None:
    with suppress(Exception):  # a Spark that is gone has no progress
        while not ended.wait(_POLL_SECONDS):
            tracker = session.sparkContext.statusTracker()
            if running := list(filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))):
                advance(sum(s.numCompletedTasks for s in running), sum(s.numTasks for s in running))
