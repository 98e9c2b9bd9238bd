"""Reads the connections of Airflow's Google and Azure providers into options that a node can renew from.

A hook's own credentials cannot travel as JSON. So a hook is asked only for those that nothing else can make.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Connection

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_bool
from airflow_torch.storage.stores.gcs import ACCESS_TOKEN, CHAIN, SCOPES

log = logging.getLogger(__name__)

GOOGLE_TYPE = "google_cloud_platform"
AZURE_TYPES = ("wasb", "adls")

_GOOGLE_KEYS = ("keyfile_dict", "key_path", "credential_config_file")
_GOOGLE_HOOK_ONLY = ("key_secret_name", "idp_issuer_url")
_MANAGED = ("managed_identity_client_id", "workload_identity_tenant_id")


@contextmanager
def from_hook(conn_id: str, provider: str, reason: str) -> Iterator[None]:
    """Around the import and the call of a hook."""
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(
            f"The connection {conn_id!r} uses {reason}, which needs Airflow's own hook ({error}). "
            f"Install apache-airflow-providers-{provider} where the task runs."
        ) from None
    log.warning("Connection %r uses %s, so its credentials are not renewed within a try.", conn_id, reason)


def gcs_options(connection: Connection, extras: Mapping[str, Any]) -> dict[str, Any]:
    conn_id, given = connection.conn_id, _fields(extras)
    options = {"endpoint_url": given["gcs.endpoint"]} if "gcs.endpoint" in given else {}
    if given.get("is_anonymous"):
        return options | {"token": "anon"}
    if reason := next((name for name in _GOOGLE_HOOK_ONLY if name in given), None):
        with from_hook(conn_id, "google", reason):
            from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
            from google.auth.transport.requests import Request

            credentials = GoogleBaseHook(gcp_conn_id=conn_id).get_credentials()
            credentials.refresh(Request())
        return options | {ACCESS_TOKEN: credentials.token}
    keys = [_google_key(conn_id, name, given[name]) for name in _GOOGLE_KEYS if name in given]
    if len(keys) > 1:
        raise ConfigurationError(f"Give connection {conn_id!r} only one of {', '.join(_GOOGLE_KEYS)}.")
    if not keys and CHAIN not in given:
        _require_ambient(conn_id, given, "a key in keyfile_dict or key_path")
    identity = {"token": keys[0] if keys else "google_default"}
    return (
        options | identity | {CHAIN: _listed(given.get(CHAIN, [])), SCOPES: _listed(given.get("scope", []))}
    )


def _google_key(conn_id: str, name: str, value: Any) -> dict[str, Any]:
    """A file is read here, so that the nodes need no copy of it."""
    try:
        key = dict(value if isinstance(value, dict) else json.loads(Path(value).read_text()))
    except (OSError, ValueError, TypeError):
        raise ConfigurationError(
            f"The {name} of connection {conn_id!r} is neither a JSON key nor a file that holds one and that "
            "this host can read. Correct it."
        ) from None
    if "private_key" in key:  # as pasted into a form
        key = {"type": "service_account", **key, "private_key": key["private_key"].replace("\\n", "\n")}
    return key


def _listed(value: str | list[str]) -> list[str]:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def azure_options(connection: Connection, extras: Mapping[str, Any]) -> dict[str, Any]:
    """The first identity that the connection has, in the order of the provider's hooks."""
    given = _fields(extras)
    if "connection_string" in given:
        return {"connection_string": given["connection_string"]}
    signed = urlsplit(given.get("sas_token", ""))  # it may be a whole URL
    account, url = _azure_account(connection, signed.netloc or given.get("account_url"), given)
    server = {"account_name": account, "account_host": url.partition("://")[2]}
    if "tenant_id" in given:
        if not (connection.login and connection.password) or given.get("client_secret_auth_config"):
            raise ConfigurationError(
                f"With a tenant_id, connection {connection.conn_id!r} needs a client id as its login, a "
                "client secret as its password, and no client_secret_auth_config. For another authority, "
                "set AZURE_AUTHORITY_HOST on every host."
            )
        client = {"client_id": connection.login, "client_secret": connection.password}
        return server | client | {"tenant_id": given["tenant_id"]}
    # In a connection string, because adlfs lets one from the environment override any other option.
    address = f"BlobEndpoint={url};AccountName={account}"
    if "sas_token" in given and "shared_access_key" not in given:
        return {"connection_string": f"{address};SharedAccessSignature={signed.query or signed.path}"}
    if key := given.get("shared_access_key") or connection.password or given.get("account_key"):
        kind = "SharedAccessSignature" if "sig=" in key else "AccountKey"
        return {"connection_string": f"{address};{kind}={key.lstrip('?')}"}
    if as_bool("anon", given.get("anon", False)):
        return {"connection_string": address}
    if not (managed := {name: given[name] for name in _MANAGED if name in given}):
        _require_ambient(connection.conn_id, given, "an account key as its password, or a sas_token")
    return server | managed | {"anon": False}


def _azure_account(connection: Connection, address: str | None, given: Mapping[str, Any]) -> tuple[str, str]:
    """Its name, and the URL of its blob service. The host may be either."""
    login = None if "tenant_id" in given else connection.login
    address = address or connection.host or given.get("account_name") or login
    if not address:
        raise ConfigurationError(
            f"The connection {connection.conn_id!r} names no storage account. Give that as its host."
        )
    if "." not in address and "/" not in address:
        name = login if login and connection.conn_type == "wasb" else address
        address = f"{name}.blob.core.windows.net"
    parts = urlsplit(address if "://" in address else f"https://{address}")
    host = parts.netloc.replace(".dfs.", ".blob.", 1)
    account = host.partition(".")[0] if ".blob." in host else parts.path.strip("/") or login or host
    return account, f"{parts.scheme}://{host}{parts.path.rstrip('/')}"


def _fields(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Older forms put "extra__<type>__" before each name."""
    return {re.sub(r"^extra__\w+?__", "", name): value for name, value in extras.items()} | dict(extras)


def _require_ambient(conn_id: str, given: Mapping[str, Any], wanted: str) -> None:
    if not as_bool("ambient", given.get("ambient", False)):
        raise ConfigurationError(
            f"The connection {conn_id!r} needs {wanted}. "
            'To use each host\'s own identity instead, put {"ambient": true} in its extra.'
        )
