"""Turns the connection in `storage_conn_id` into fsspec options, by protocol."""

from typing import Any
from urllib.parse import urlsplit

import fsspec
from airflow.sdk import Connection

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections import find_connection, read_extras, register_secrets
from airflow_torch.hooks.connections.aws import s3_options
from airflow_torch.hooks.connections.azure import azure_options
from airflow_torch.hooks.connections.google import gcs_options
from airflow_torch.masking import secrets_in_options
from airflow_torch.storage.credentials import ANY_PROTOCOL, HOSTS, HTTP_PROTOCOLS, Credentials
from airflow_torch.storage.location import protocol_of

_DATABASE_TYPES = ("jdbc", "postgres", "postgresql", "mysql", "mariadb", "mssql", "oracle", "redshift")
_S3_TYPES = ("aws", "s3", "s3a")
_S3_HINTS = {"aws_access_key_id", "aws_secret_access_key", "endpoint_url", "region_name", "secret"}
_PROTOCOLS_WITH_LOGIN = ("ftp", "sftp", "smb")


def storage_credentials(conn_id: str) -> Credentials:
    """Its secrets are hidden from the task's log from now on."""
    connection = find_connection("storage_conn_id", conn_id)
    credentials = _credentials(connection, read_extras(connection))
    register_secrets(*secrets_in_options(credentials))
    return credentials


def _credentials(connection: Connection, extras: dict[str, Any]) -> Credentials:
    kind = (connection.conn_type or "generic").lower()
    is_login = kind == "generic" and connection.login and not {"protocol", *_S3_HINTS} & extras.keys()
    if kind in _DATABASE_TYPES or is_login:
        return {"jdbc": {}}  # a JDBC source reads the connection itself, so its password goes no further
    if kind in _S3_TYPES:
        return {"s3": s3_options(connection, extras)}
    if kind == "google_cloud_platform":
        return {"gcs": gcs_options(connection, extras)}
    if kind in ("wasb", "adls"):
        return {"abfs": azure_options(connection, extras)}
    protocols = fsspec.available_protocols()
    if extras and all(name in protocols and isinstance(part, dict) for name, part in extras.items()):
        return {protocol_of(f"{name}://"): _with_hosts(connection, part) for name, part in extras.items()}
    protocol = protocol_of(f"{extras.pop('protocol', kind)}://")
    if protocol == "s3" or (protocol == "generic" and _S3_HINTS & extras.keys()):
        return {"s3": s3_options(connection, extras)}
    if protocol not in (*protocols, "generic"):
        raise ConfigurationError(
            f"The connection {connection.conn_id!r} is for {protocol!r}, and storage_conn_id needs one of "
            "type 'aws', 'google_cloud_platform', 'wasb' or 'adls', or of type 'generic' with the store's "
            "fsspec options as its extra."
        )
    options = _with_hosts(connection, _login(connection, protocol) | extras)
    return {ANY_PROTOCOL if protocol == "generic" else protocol: options}


def _with_hosts(connection: Connection, options: dict[str, Any]) -> dict[str, Any]:
    """The servers that the options may go to: those that they name, or else the connection's host."""
    hosts = options.get(HOSTS) or (
        [_address(connection)] if connection.host and "host" not in options else []
    )
    hosts = hosts.replace(",", " ").split() if isinstance(hosts, str) else hosts
    if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
        raise ConfigurationError(
            f'In the extra of connection {connection.conn_id!r}, "{HOSTS}" must be a list of addresses, '
            'as in ["https://files.example:8443"].'
        )
    return options | {HOSTS: hosts} if hosts else options


def _address(connection: Connection) -> str:
    """Airflow's form has the scheme in the host or in the schema, and the port in the host or on its own."""
    host = connection.host or ""
    parts = urlsplit(host if "://" in host else f"//{host}")
    scheme = parts.scheme or (connection.schema if connection.schema in HTTP_PROTOCOLS else "")
    address = parts.netloc.rpartition("@")[2]
    if connection.port and not address.rpartition(":")[2].isdigit():
        address += f":{connection.port}"
    return f"{scheme}://{address}" if scheme else address


def _login(connection: Connection, protocol: str) -> dict[str, Any]:
    if protocol in _PROTOCOLS_WITH_LOGIN:
        fields = {"username": connection.login, "password": connection.password}
        return {name: value for name, value in fields.items() if value}
    if connection.password:
        raise ConfigurationError(
            f"The password of connection {connection.conn_id!r} would go unused. For S3, give the connection "
            "the type 'aws'; for another store, put its fsspec options in the extra."
        )
    return {}
