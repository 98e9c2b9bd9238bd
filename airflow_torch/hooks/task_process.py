"""Facts about the Airflow process that a task runs in."""

import os

from airflow_torch.hooks.internals import has_supervisor_process


def supervisor_pid() -> int | None:
    """None under `dag.test()`, whose parent is only the shell that started it."""
    return os.getppid() if has_supervisor_process() else None
