"""Keeps a task's report in Airflow's state store, where the tab reads it behind Airflow's permissions.

A trigger may not write there, so while a task is deferred its report is an XCom.
"""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from airflow_torch.hooks.compatibility import HAS_STATE_STORE, AirflowSkipException, TaskDeferred, conf
from airflow_torch.hooks.internals import BaseXCom
from airflow_torch.hooks.secrets import redact_secrets
from airflow_torch.hooks.task_process import supervisor_pid
from airflow_torch.hooks.task_state import TaskKey
from airflow_torch.masking import mask_data
from airflow_torch.reports.report import FORMAT_VERSION, TaskReport

log = logging.getLogger(__name__)

KEY = "airflow_torch"
MAX_REPORT_BYTES = 64_000
# Often at first, while someone is likely to be watching. Each is a write to Airflow's database.
_PAUSE_SECONDS = (2.0, 10.0)
_LAST_WRITE_SECONDS = 60


@contextmanager
def publish_report(report: TaskReport, context: Mapping[str, Any], *, was_deferred: bool) -> Iterator[None]:
    """Stores the report periodically during the block, and at its end. That never fails the task."""
    store = context.get("task_state_store")  # there is none before Airflow 3.3
    if store is None or report.kind is None:
        report.is_shown = False
        yield
        return
    if was_deferred:
        DeferredReport(TaskKey.of(context["ti"]), report).load()
    elif context["ti"].try_number > 1:
        with suppress(Exception):
            _carry_on(report, store.get(KEY))
    writer = _ReportWriter(store, report)
    writer.start()
    try:
        yield
    except TaskDeferred:
        report.is_deferred = True
        raise
    except AirflowSkipException:
        report.succeed({})
        raise
    except BaseException as error:
        report.fail(error, redact_secrets)
        raise
    finally:
        writer.ended.set()
        writer.join(_LAST_WRITE_SECONDS)
        if report.is_deferred:
            DeferredReport(TaskKey.of(context["ti"]), report).store(at_once=True)
        elif was_deferred:
            DeferredReport(TaskKey.of(context["ti"]), report).remove()


class DeferredReport:
    """In Airflow's own database, where the tab reads it, whatever the XCom backend. It never raises."""

    def __init__(self, task: TaskKey, report: TaskReport) -> None:
        self._where = {"key": KEY, **task._asdict()}
        self._report = report
        self._stored: dict[str, Any] = {}
        self._began = self._due_at = time.monotonic()

    def load(self) -> None:
        self._report.is_shown = HAS_STATE_STORE
        with suppress(Exception):
            if HAS_STATE_STORE:
                _carry_on(self._report, BaseXCom.get_one(**self._where))

    def store(self, *, at_once: bool) -> None:
        now, (shortest, longest) = time.monotonic(), _PAUSE_SECONDS
        if not HAS_STATE_STORE or (now < self._due_at and not at_once):
            return
        self._due_at = now + min(max(shortest, (now - self._began) / 60), longest)
        with suppress(Exception):
            document = _document(self._report)
            if (content := {**document, "time": None}) != self._stored:  # a job may wait for days
                BaseXCom.set(value=document, **self._where)
                self._stored = content

    def remove(self) -> None:
        with suppress(Exception):
            BaseXCom.delete(**self._where)


def _carry_on(report: TaskReport, earlier: Any) -> None:
    if (earlier["version"], earlier["kind"]) == (FORMAT_VERSION, report.kind):
        report.carry_on(earlier)


def _document(report: TaskReport) -> dict[str, Any]:
    allowed = conf.getint("state_store", "max_value_storage_bytes", fallback=0) or MAX_REPORT_BYTES
    # Text by text, since Airflow's own masking stops at a depth.
    return mask_data(report.document(min(allowed, MAX_REPORT_BYTES)), redact_secrets)


class _ReportWriter(threading.Thread):
    """Also makes the last write: a timeout in the main thread would cut off its message to Airflow."""

    def __init__(self, store: Any, report: TaskReport) -> None:
        super().__init__(name="airflow-torch-report", daemon=True)
        self.ended = threading.Event()
        self._store = store
        self._report = report
        self._has_warned = False

    def run(self) -> None:
        started, (shortest, longest) = time.monotonic(), _PAUSE_SECONDS
        # Under `dag.test()`, the channel to Airflow cannot be shared with the task's own thread.
        pause = shortest if supervisor_pid() else None
        while not self.ended.wait(pause):
            write_started = time.monotonic()
            is_stored = self._write()
            pause = min(max(shortest, (write_started - started) / 60), longest) if is_stored else 6 * longest
            pause = max(pause, 5 * (time.monotonic() - write_started))  # a slow Airflow is asked less often
        self._write()

    def _write(self) -> bool:
        try:
            from airflow.sdk import NEVER_EXPIRE  # type: ignore[attr-defined]  # new in Airflow 3.3

            # Airflow deletes it together with the DAG run.
            self._store.set(KEY, _document(self._report), retention=NEVER_EXPIRE)
        except Exception as error:
            if not self._has_warned:
                log.warning("The task's tab cannot be updated, and the task carries on: %s", error)
            self._has_warned = True
            return False
        return True
