"""Tells a store's passing errors from its lasting ones, and waits out the first kind."""

import errno
import logging
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.settings.arguments import as_float

log = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_SECONDS = "AIRFLOW_TORCH_RETRY_SECONDS"

_LONGEST_PAUSE = 5.0
_NETWORK_ERRNOS = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.EAGAIN)
# By name, since the libraries that define them are optional.
_NETWORK_CLASSES = {
    *("ConnectionError", "TimeoutError", "gaierror", "IncompleteRead", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "HTTPClientError", "ResponseParserError"),
    *("ServiceRequestError", "ServiceResponseError"),
}
_QUERY = re.compile(r"(https?://[^\s?]*)\?\S+", re.I)
_gives_up: ContextVar[Callable[[], bool]] = ContextVar("gives_up", default=lambda: False)


class RefusedError(ConfigurationError, PermissionError):
    """The store refuses these credentials, or has no such bucket."""


class UnreachableError(AirflowTorchError, ConnectionError):
    """The store kept failing. That says nothing about the file."""


class ExpiredError(UnreachableError):
    """Waiting will not help, but the task's next try looks the connection up again, and may fare better."""


@contextmanager
def giving_up(when: Callable[[], bool]) -> Iterator[None]:
    """In this block and this thread, a failing call is not tried again once `when()` holds."""
    token = _gives_up.set(when)
    try:
        yield
    finally:
        _gives_up.reset(token)


def retried(call: Callable[[], Result], uri: str, explain: Callable[[Exception], Exception | None]) -> Result:
    """`explain` gives the error to raise for a lasting failure, and None for a passing one."""
    uri, failed_at, pause = shown(uri), None, 0.1
    while True:
        try:
            return call()
        except Exception as error:
            if isinstance(error, AirflowTorchError) or (lasting := explain(error)) is error:
                raise
            if lasting is not None:
                raise lasting from None
            reason = f"{type(error).__name__}: {_without_queries(str(error))[:300]}"
        if failed_at is None:
            failed_at = time.monotonic()
        waited = time.monotonic() - failed_at
        if waited >= _patience() or _gives_up.get()():
            raise UnreachableError(
                f"Cannot reach {uri}, after trying for {waited:.0f} s ({reason}). "
                "Check the store's address, and that it is running."
            )
        if pause == 0.8:  # once, and not for a mere hiccup
            log.warning("Cannot reach %s (%s). Trying again for up to %.0f s.", uri, reason, _patience())
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # the script's seeded draws stay its own
        pause = min(2 * pause, _LONGEST_PAUSE)


def shown(uri: str) -> str:
    """For messages. The query of a presigned URL is a secret; on other stores, "?" is part of a name."""
    address, mark, _ = uri.partition("?")
    return f"{address}?..." if mark and uri.lower().startswith(("http://", "https://")) else uri


def is_passing(error: BaseException | None) -> bool:
    """Causes count too: some file systems report a lost connection as a missing file."""
    while error is not None and "CERTIFICATE_VERIFY_FAILED" not in str(error):
        if _NETWORK_CLASSES & class_names(error) or getattr(error, "errno", None) in _NETWORK_ERRNOS:
            return True
        if (status := http_status(error)) in (408, 429) or (500 <= status < 600 and status != 501):
            return True
        error = error.__cause__
    return False


def class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def http_status(error: BaseException) -> int:
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in statuses if isinstance(status, int)), 0)


def _without_queries(text: str) -> str:
    return _QUERY.sub(r"\1?...", text)


def _patience() -> float:
    return as_float(RETRY_SECONDS, os.environ.get(RETRY_SECONDS) or 120, minimum=0)
