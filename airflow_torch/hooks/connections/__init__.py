"""Turns Airflow connections into plain options, with a module for each kind. Here is what they share.

The options travel to nodes as JSON, and a node renews its credentials from them. Those of a provider's hook
cannot travel, so a hook is asked only for credentials that nothing else can make.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow.sdk import Connection
from airflow.sdk.log import mask_secret

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.compatibility import AirflowNotFoundException
from airflow_torch.hooks.internals import get_connection
from airflow_torch.settings.arguments import as_bool

log = logging.getLogger(__name__)


def find_connection(argument: str, conn_id: str, *, without: str = "") -> Connection:
    """`without` says what leaving the argument out is good for."""
    try:
        return get_connection(conn_id)
    except AirflowNotFoundException:
        raise ConfigurationError(
            f"{argument} names the connection {conn_id!r}, which Airflow cannot find or read. "
            f"Create it, or leave {argument} out{without and ' '}{without}."
        ) from None


def read_extras(connection: Connection) -> dict[str, Any]:
    """Airflow's own `extra_dejson` takes a mistyped extra for an empty one."""
    try:
        extras = json.loads(connection.extra or "{}")
    except ValueError:
        extras = None
    if not isinstance(extras, dict):
        raise ConfigurationError(
            f"The extra of connection {connection.conn_id!r} must be a JSON object. Correct it."
        )
    return {name: _parse_value(value) for name, value in extras.items() if value not in (None, "")}


def _parse_value(value: Any) -> Any:
    """In a connection typed as a URI, every extra is text."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        return json.loads(value) if value.startswith("{") else value
    except ValueError:
        return value


def without_prefixes(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Older forms put "extra__<type>__" before each name."""
    return {re.sub(r"^extra__\w+?__", "", name): value for name, value in extras.items()} | dict(extras)


def wants_ambient(given: Mapping[str, Any]) -> bool:
    """Whether the connection asks for each host's own identity."""
    return as_bool("ambient", given.get("ambient", False))


def require_ambient(conn_id: str, given: Mapping[str, Any], wanted: str) -> None:
    if not wants_ambient(given):
        raise ConfigurationError(
            f"The connection {conn_id!r} needs {wanted}. "
            'To use each host\'s own identity instead, put {"ambient": true} in its extra.'
        )


@contextmanager
def provider_hook(conn_id: str, provider: str, reason: str) -> Iterator[None]:
    """Around the import and the call of a hook."""
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(
            f"The connection {conn_id!r} uses {reason}, which needs Airflow's own hook ({error}). "
            f"Install apache-airflow-providers-{provider} where the task runs."
        ) from None
    log.warning("Connection %r uses %s, so its credentials are not renewed within a try.", conn_id, reason)


def register_secrets(*secrets: str | None) -> None:
    """Airflow masks them in its logs from now on. It decides itself which are too short."""
    for secret in filter(None, secrets):
        mask_secret(secret)
