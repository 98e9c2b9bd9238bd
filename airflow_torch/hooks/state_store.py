"""Keeps a task's report in Airflow's state store, where the tab reads it behind Airflow's permissions."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from airflow_torch.hooks.compatibility import conf
from airflow_torch.hooks.secrets import redact_secrets
from airflow_torch.hooks.task_process import supervisor_pid
from airflow_torch.masking import mask_data
from airflow_torch.reports.report import FORMAT_VERSION, TaskReport

log = logging.getLogger(__name__)

KEY = "airflow_torch"
MAX_REPORT_BYTES = 64_000
# Often at first, while someone is likely to be watching. Each is a write to Airflow's database.
_PAUSE_SECONDS = (2.0, 10.0)
_LAST_WRITE_SECONDS = 60


@contextmanager
def publish_report(report: TaskReport, context: Mapping[str, Any]) -> Iterator[None]:
    """Stores the report periodically during the block, and at its end. That never fails the task."""
    store = context.get("task_state_store")  # there is none before Airflow 3.3
    if store is None or report.kind is None:
        yield
        return
    if context["ti"].try_number > 1:
        with suppress(Exception):
            earlier = store.get(KEY)
            if (earlier["version"], earlier["kind"]) == (FORMAT_VERSION, report.kind):
                report.carry_on(earlier)
    writer = _ReportWriter(store, report)
    writer.start()
    try:
        yield
    except BaseException as error:
        report.fail(error, redact_secrets)
        raise
    finally:
        writer.ended.set()
        writer.join(_LAST_WRITE_SECONDS)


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

            allowed = conf.getint("state_store", "max_value_storage_bytes", fallback=0) or MAX_REPORT_BYTES
            # Text by text, since Airflow's own masking stops at a depth.
            document = mask_data(self._report.document(min(allowed, MAX_REPORT_BYTES)), redact_secrets)
            # Airflow deletes it together with the DAG run.
            self._store.set(KEY, document, retention=NEVER_EXPIRE)
        except Exception as error:
            if not self._has_warned:
                log.warning("The task's tab cannot be updated, and the task carries on: %s", error)
            self._has_warned = True
            return False
        return True
