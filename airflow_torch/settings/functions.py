"""Checks the functions that users pass, and reports their failures."""

import inspect
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from airflow_torch.errors import ConfigurationError, UserCodeError, format_traceback
from airflow_torch.settings.arguments import as_bool, is_unset

log = logging.getLogger(__name__)


def may_reuse(reuse: Any, **functions: Any) -> bool:
    """A function can read the clock, a file or a package unseen, so only its author can vouch for it."""
    if not is_unset(reuse):
        return as_bool("reuse", reuse)
    given = [name for name, function in functions.items() if function is not None]
    if given:
        log.info(
            "Building again, since %s may depend on more than its arguments and code. If it does not, "
            "pass reuse=True.",
            " or ".join(given),
        )
    return not given


def check_kwargs(name: str, function: Any, kwargs: Any, purpose: str, *takes: str) -> dict[str, Any]:
    """The argument `<name>_kwargs`, once the function is known to take it after what `takes` describes."""
    kwargs = kwargs or {}
    if not isinstance(kwargs, Mapping):
        raise ConfigurationError(f"{name}_kwargs must be a dict, not a {type(kwargs).__name__}.")
    if function is None and not kwargs:
        return {}
    if not callable(function):
        raise ConfigurationError(f"{name} must be a function {purpose}, not {function!r}.")
    try:
        with suppress(ValueError):  # a compiled function need not tell its signature
            inspect.signature(function, follow_wrapped=False).bind(*takes, **kwargs)
    except TypeError as error:
        raise ConfigurationError(
            f"{name} must take {', '.join(takes)} and the {name}_kwargs {list(kwargs)}: {error}."
        ) from None
    return dict(kwargs)


def user_code_error(subject: str, error: BaseException) -> UserCodeError:
    """With the traceback as text, because one does not survive the way back from a worker."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    return UserCodeError(f"{subject} raised {error!r:.500}\n{format_traceback(error, frames)}")
