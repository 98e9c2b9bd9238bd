"""Facts about the Airflow process that a task runs in."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CommsDecoder
from airflow.sdk.log import redact

# Airflow masks by name too, and TOKENIZERS_PARALLELISM=false must not blot out every "false".
_SHORTEST_SECRET = 8


def supervisor_pid() -> int | None:
    """None under `dag.test()`, whose parent is only the shell that started it."""
    return os.getppid() if isinstance(getattr(task_runner, "SUPERVISOR_COMMS", None), CommsDecoder) else None


def secret_values(env: Mapping[str, str]) -> list[str]:
    """The values that Airflow would mask, by their name or content, as they are and as a URL spells them."""
    masked = without_secrets(dict(env))
    values = {
        value for name, value in env.items() if masked[name] != value and len(value) >= _SHORTEST_SECRET
    }
    forms = {form for value in values for form in (value, quote(value, safe=""), *value.splitlines())}
    return sorted((form for form in forms if len(form) >= _SHORTEST_SECRET), key=len, reverse=True)


def without_secrets(value: Any) -> Any:
    """With what Airflow would mask in a log masked."""
    return redact(value)
