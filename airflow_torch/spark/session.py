"""A SparkSession for the length of a block, whose jobs never outlive the block, and their progress."""

import logging
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pyspark.errors import AnalysisException, PySparkRuntimeError
from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.spark.internals import is_connect, reconnect_after_interrupt, restore_connect_mode
from airflow_torch.spark.jvm import driver_session
from airflow_torch.spark.settings import SparkSettings

log = logging.getLogger(__name__)

_DEFAULTS = {"spark.sql.session.timeZone": "UTC"}
_CANCEL_SECONDS = 5
# These print a whole Java stack trace for an error that is then raised anyway.
_NOISY_LOGGERS = ("DataFrameQueryContextLogger", "SQLQueryContextLogger")

_POLL_SECONDS = 1.5


@contextmanager
def open_session(settings: SparkSettings, cancelled: threading.Event) -> Iterator[SparkSession]:
    """Once `cancelled` is set, every job of the block is cancelled, and the block fails."""
    settings = replace(settings, conf={**_DEFAULTS, **settings.conf})
    try:
        if not cancelled.is_set():
            with (
                _silence_pyspark(),
                _find_or_start_session(settings) as session,
                reconnect_after_interrupt(session),
                _cancel_jobs_on_exit(session, cancelled),
            ):
                yield session
    except Exception:
        if not cancelled.is_set():
            raise
    if cancelled.is_set():
        raise AirflowTorchError("The Spark jobs were cancelled, because the task was stopped.")


@contextmanager
def override_conf(session: SparkSession, conf: Mapping[str, str]) -> Iterator[None]:
    """Change settings of a running session for the length of the block."""
    before = {key: session.conf.get(key, None) for key in conf}
    for key, value in conf.items():
        try:
            session.conf.set(key, value)
        except AnalysisException:
            log.warning("%s is left as it is: a running Spark cannot change it.", key)
            del before[key]
    try:
        yield
    finally:
        with suppress(Exception):  # Spark may be gone, and the block's own error says more
            for key, earlier in before.items():
                if earlier is None:
                    session.conf.unset(key)
                else:
                    session.conf.set(key, earlier)


def _find_or_start_session(settings: SparkSettings) -> AbstractContextManager[SparkSession]:
    if settings.is_connect:
        return _connect_session(settings)
    try:
        running = SparkSession.active()  # a process can hold only one driver
    except PySparkRuntimeError:
        return driver_session(settings)
    return _reuse_session(running, settings)


@contextmanager
def _connect_session(settings: SparkSettings) -> Iterator[SparkSession]:
    with restore_connect_mode():
        session = SparkSession.builder.remote(str(settings.master)).create()
        try:
            with override_conf(session, settings.conf):
                yield session
        finally:
            session.stop()


@contextmanager
def _reuse_session(session: SparkSession, settings: SparkSettings) -> Iterator[SparkSession]:
    running = SparkSettings(session.conf.get("spark.master", None))
    # Spark adds the scheme to the address of Kubernetes.
    masters = {str(one.master).replace("https://", "") for one in (running, settings)}
    if settings.master and len(masters) > 1 and not (running.is_local and settings.is_local):
        raise ConfigurationError(
            f"This process already runs Spark on {running.master}, so it cannot use {settings.master}. "
            "Stop that session first, and start none while the DAG file is read."
        )
    with override_conf(session, settings.conf):
        yield session


@contextmanager
def _cancel_jobs_on_exit(session: SparkSession, cancelled: threading.Event) -> Iterator[None]:
    """Cancels from a thread: a signal handler would interrupt a call to Spark, and cannot make another."""
    add, remove, cancel = job_tags(session)
    tag, ended = f"airflow-torch-{uuid.uuid4().hex}", threading.Event()

    def watch() -> None:
        with suppress(Exception):  # a Spark that is gone has no jobs
            while not ended.wait(0.2):
                if cancelled.is_set():
                    cancel(tag)
            cancel(tag)

    add(tag)
    watcher = threading.Thread(target=watch, name="spark-cancel", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join(_CANCEL_SECONDS)
        with suppress(Exception):
            remove(tag)


class JobTags(NamedTuple):
    """The methods that add a tag to this thread's jobs, remove it, and cancel by it."""

    add: Callable[[str], object]
    remove: Callable[[str], object]
    cancel: Callable[[str], object]


def job_tags(session: SparkSession) -> JobTags:
    if is_connect(session):
        return JobTags(session.addTag, session.removeTag, session.interruptTag)
    # A classic session's own tags cannot be interrupted from another thread.
    context = session.sparkContext
    return JobTags(context.addJobTag, context.removeJobTag, context.cancelJobsWithTag)


@contextmanager
def _silence_pyspark() -> Iterator[None]:
    """Keep pyspark out of the task log."""
    loggers = [PySparkLogger.getLogger(name) for name in _NOISY_LOGGERS] + [logging.getLogger("py4j")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*pandas >= 3", category=FutureWarning)
            warnings.filterwarnings("ignore", message=".*coalescePartitions.minPartitionNum")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(max(level, logging.WARNING))  # py4j goes on talking as its objects are freed


@contextmanager
def track_task_progress(session: SparkSession, advance: Callable[[int, int], None]) -> Iterator[None]:
    """Reports the tasks of the running stages. `advance(done, total)` may be called from another thread."""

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
    poller = threading.Thread(target=_poll_progress, args=(session, advance, ended), daemon=True)
    poller.start()
    try:
        yield
    finally:
        ended.set()


def _poll_progress(
    session: SparkSession, advance: Callable[[int, int], None], ended: threading.Event
) -> None:
    with suppress(Exception):  # a Spark that is gone has no progress
        while not ended.wait(_POLL_SECONDS):
            tracker = session.sparkContext.statusTracker()
            if running := list(filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))):
                advance(sum(s.numCompletedTasks for s in running), sum(s.numTasks for s in running))
