"""Facts about the Airflow process that a task runs in."""

import os
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CommsDecoder
from airflow.sdk.log import redact


def supervisor_pid() -> int | None:
    """None under `dag.test()`, whose parent is only the shell that started it."""
    return os.getppid() if isinstance(getattr(task_runner, "SUPERVISOR_COMMS", None), CommsDecoder) else None


def without_secrets(value: Any) -> Any:
    """With what Airflow would mask in a log masked."""
    return redact(value)
