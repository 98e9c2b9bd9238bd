"""Lets a command find connections where `airflow connections get` does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_CONTEXT = "_AIRFLOW_PROCESS_CONTEXT"


@contextmanager
def reading_connections() -> Iterator[None]:
    """Outside a task, Airflow looks in its database only for a process that calls itself a server."""
    if _CONTEXT in os.environ:
        yield
        return
    os.environ[_CONTEXT] = "server"
    try:
        yield
    finally:
        del os.environ[_CONTEXT]
