"""Facts about the Airflow process that a task runs in, and which of its values Airflow takes for secrets."""

import os
import re
from collections.abc import Mapping
from typing import Any

from airflow_torch.hooks.internals import has_supervisor_process, redact
from airflow_torch.masking import MASK, encoded_forms, is_too_short_for_secret


def supervisor_pid() -> int | None:
    """None under `dag.test()`, whose parent is only the shell that started it."""
    return os.getppid() if has_supervisor_process() else None


def secret_values(env: Mapping[str, str], args: list[str]) -> list[str]:
    """The encoded forms of what Airflow would mask in these, by name or by content."""
    pairs = zip(
        [*env.values(), *args], [*redact_secrets(dict(env)).values(), *redact_secrets(args)], strict=True
    )
    values = {part for plain, masked in pairs if plain != masked for part in _masked_parts(plain, masked)}
    values |= {line for value in values for line in value.splitlines()}  # output is masked line by line
    # A name alone is weak evidence: TOKENIZERS_PARALLELISM=false must not blot out every "false".
    return [
        form for form in encoded_forms(values) if not is_too_short_for_secret(form) or redact(form) != form
    ]


def _masked_parts(plain: str, masked: str) -> tuple[str, ...]:
    match = re.fullmatch("(.+?)".join(map(re.escape, masked.split(MASK))), plain, re.DOTALL)
    return match.groups() if match else (plain,)


def redact_secrets(value: Any) -> Any:
    """With what Airflow would mask in a log masked."""
    return redact(value)
