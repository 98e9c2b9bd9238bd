"""Which of a task's values are secrets, by Airflow's own masker."""

import re
from collections.abc import Mapping
from typing import Any

from airflow_torch.hooks.internals import redact
from airflow_torch.masking import MASK, encoded_forms, is_too_short_for_secret

# Airflow takes any name with "token" in it for a secret's.
_WORDS_OF_TEXT_MODELS = re.compile(
    r"(?P<secret>(api|hf|access|auth)[\W_]?token(?!i[sz]))"
    "|(?<![a-z])(pad|eos|bos|unk|sep|cls|mask)_token|token_(column|type|id)s?(?![a-z])|token(s|i[sz])",
    re.IGNORECASE,
)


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


def find_argument_secrets(texts: list[tuple[str, str]]) -> list[str]:
    """Those among named texts, known by its content or by the name that it is passed under."""
    named = {
        _WORDS_OF_TEXT_MODELS.sub(r"\g<secret>", f"{name}.{n}"): text for n, (name, text) in enumerate(texts)
    }
    return secret_values(named, [])


def _masked_parts(plain: str, masked: str) -> tuple[str, ...]:
    match = re.fullmatch("(.+?)".join(map(re.escape, masked.split(MASK))), plain, re.DOTALL)
    return match.groups() if match else (plain,)


def redact_secrets(value: Any) -> Any:
    """With what Airflow would mask in a log masked."""
    return redact(value)
