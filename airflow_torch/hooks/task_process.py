"""Facts about the Airflow process that a task runs in."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from airflow_torch.hooks.internals import has_supervisor_process, redact

# Airflow masks by name too, and TOKENIZERS_PARALLELISM=false must not blot out every "false".
_SHORTEST_SECRET = 8


def supervisor_pid() -> int | None:
    """None under `dag.test()`, whose parent is only the shell that started it."""
    return os.getppid() if has_supervisor_process() else None


def secret_values(env: Mapping[str, str], args: list[str]) -> list[str]:
    """What Airflow would mask in these, by name or by content, as it is and as a URL spells it."""
    pairs = zip(
        [*env.values(), *args], [*redact_secrets(dict(env)).values(), *redact_secrets(args)], strict=True
    )
    values = {part for plain, masked in pairs if plain != masked for part in _masked_parts(plain, masked)}
    forms = {form for value in values for form in (value, quote(value, safe=""), *value.splitlines())}
    return sorted((form for form in forms if len(form) >= _SHORTEST_SECRET), key=len, reverse=True)


def _masked_parts(plain: str, masked: str) -> tuple[str, ...]:
    match = re.fullmatch("(.+?)".join(map(re.escape, masked.split("***"))), plain, re.DOTALL)
    return match.groups() if match else (plain,)


def redact_secrets(value: Any) -> Any:
    """With what Airflow would mask in a log masked."""
    return redact(value)
