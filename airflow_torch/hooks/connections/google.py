"""Turns a Google Cloud connection into the options of gcsfs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow.sdk import Connection

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections import provider_hook, require_ambient, without_prefixes
from airflow_torch.storage.stores.gcs import ACCESS_TOKEN, CHAIN, SCOPES

_KEY_FIELDS = ("keyfile_dict", "key_path", "credential_config_file")
_HOOK_ONLY_FIELDS = ("key_secret_name", "idp_issuer_url")


def gcs_options(connection: Connection, extras: Mapping[str, Any]) -> dict[str, Any]:
    conn_id, given = connection.conn_id, without_prefixes(extras)
    options = {"endpoint_url": given["gcs.endpoint"]} if "gcs.endpoint" in given else {}
    if given.get("is_anonymous"):
        return options | {"token": "anon"}
    if reason := next((name for name in _HOOK_ONLY_FIELDS if name in given), None):
        with provider_hook(conn_id, "google", reason):
            from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
            from google.auth.transport.requests import Request

            credentials = GoogleBaseHook(gcp_conn_id=conn_id).get_credentials()
            credentials.refresh(Request())
        return options | {ACCESS_TOKEN: credentials.token}
    keys = [_read_key(conn_id, name, given[name]) for name in _KEY_FIELDS if name in given]
    if len(keys) > 1:
        raise ConfigurationError(f"Give connection {conn_id!r} only one of {', '.join(_KEY_FIELDS)}.")
    if not keys and CHAIN not in given:
        require_ambient(conn_id, given, "a key in keyfile_dict or key_path")
    identity = {"token": keys[0] if keys else "google_default"}
    return (
        options | identity | {CHAIN: _as_list(given.get(CHAIN, [])), SCOPES: _as_list(given.get("scope", []))}
    )


def _read_key(conn_id: str, name: str, value: Any) -> dict[str, Any]:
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


def _as_list(value: str | list[str]) -> list[str]:
    return value.replace(",", " ").split() if isinstance(value, str) else value
