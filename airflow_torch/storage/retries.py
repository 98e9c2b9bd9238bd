"""Retries a call to a store after a transient error, and defines the errors that end the retries."""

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

_MAX_PAUSE_SECONDS = 5.0
_NETWORK_ERRNOS = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.EAGAIN)
# By name, since the libraries that define them are optional.
_NETWORK_CLASSES = {
    *("ConnectionError", "TimeoutError", "gaierror", "IncompleteRead", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "HTTPClientError", "ResponseParserError"),
    *("ServiceRequestError", "ServiceResponseError"),
}
_QUERY = re.compile(r"(https?://[^\s?]*)\?\S+", re.I)
_stop_retrying: ContextVar[Callable[[], bool]] = ContextVar("stop_retrying", default=lambda: False)


class StoreRefusedError(ConfigurationError, PermissionError):
    """The store refuses these credentials, or has no such bucket."""


class StoreUnreachableError(AirflowTorchError, ConnectionError):
    """The store kept failing. That says nothing about the file."""


class ExpiredCredentialsError(StoreUnreachableError):
    """Waiting will not help, but the task's next try looks the connection up again, and may fare better."""


@contextmanager
def stop_retrying_when(when: Callable[[], bool]) -> Iterator[None]:
    """In this block and this thread, a failing call is not tried again once `when()` holds."""
    token = _stop_retrying.set(when)
    try:
        yield
    finally:
        _stop_retrying.reset(token)


def call_with_retries(
    call: Callable[[], Result], uri: str, translate: Callable[[Exception], Exception | None]
) -> Result:
    """`translate` returns the error to raise for a permanent failure, and None for a transient one."""
    uri, failed_at, pause = printable_uri(uri), None, 0.1
    while True:
        try:
            return call()
        except Exception as error:
            if isinstance(error, AirflowTorchError) or (permanent := translate(error)) is error:
                raise
            if permanent is not None:
                raise permanent from None
            message = _QUERY.sub(r"\1?...", str(error))
            reason = f"{type(error).__name__}: {message[:300]}"
        if failed_at is None:
            failed_at = time.monotonic()
        waited = time.monotonic() - failed_at
        if waited >= retry_seconds() or _stop_retrying.get()():
            raise StoreUnreachableError(
                f"Cannot reach {uri}, after trying for {waited:.0f} s ({reason}). "
                "Check the store's address, and that it is running."
            )
        if pause == 0.8:  # once, at the fourth failure
            log.warning("Cannot reach %s (%s). Trying again for up to %.0f s.", uri, reason, retry_seconds())
        # SystemRandom leaves the training script's seeded generator untouched.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)


def printable_uri(uri: str) -> str:
    """For messages. On the web, a query or a user may be a secret; elsewhere they are part of a name."""
    if not uri.lower().startswith(("http://", "https://")):
        return uri
    address, mark, _ = uri.partition("?")
    return re.sub(r"(?<=://)[^/]*@", "", address, count=1) + ("?..." if mark else "")


def is_transient(error: BaseException | None) -> bool:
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


def retry_seconds() -> float:
    return as_float(RETRY_SECONDS, os.environ.get(RETRY_SECONDS) or 120, minimum=0)
