"""Turns an Azure connection, of type `wasb` or `adls`, into the options of adlfs."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Connection

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections import require_ambient, without_prefixes
from airflow_torch.settings.arguments import as_bool

_MANAGED_IDENTITY = ("managed_identity_client_id", "workload_identity_tenant_id")


def azure_options(connection: Connection, extras: Mapping[str, Any]) -> dict[str, Any]:
    """The first identity that the connection has, in the order of the provider's hooks."""
    given = without_prefixes(extras)
    if "connection_string" in given:
        return {"connection_string": given["connection_string"]}
    signed = urlsplit(given.get("sas_token", ""))  # it may be a whole URL
    account, url = _account(connection, signed.netloc or given.get("account_url"), given)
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
    if not (managed := {name: given[name] for name in _MANAGED_IDENTITY if name in given}):
        require_ambient(connection.conn_id, given, "an account key as its password, or a sas_token")
    return server | managed | {"anon": False}


def _account(connection: Connection, address: str | None, given: Mapping[str, Any]) -> tuple[str, str]:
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
