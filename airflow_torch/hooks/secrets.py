"""Which of a task's values are secrets, by Airflow's own masker."""

import re
from collections.abc import Mapping
from typing import Any

from airflow_torch.hooks.internals import redact
from airflow_torch.masking import MASK, encoded_forms, is_too_short_for_secret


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
