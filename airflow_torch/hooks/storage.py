"""Turns an Airflow connection into the fsspec options of a store."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import fsspec
from airflow.sdk import Connection
from airflow.sdk.log import mask_secret

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.clouds import AZURE_TYPES, GOOGLE_TYPE, azure_options, from_hook, gcs_options
from airflow_torch.hooks.compatibility import conf
from airflow_torch.hooks.connections import extras_of, find_connection
from airflow_torch.settings.arguments import as_bool
from airflow_torch.storage.access import ANY_PROTOCOL, Credentials, secrets_in
from airflow_torch.storage.hosts import HOSTS, WEB
from airflow_torch.storage.location import protocol_of
from airflow_torch.storage.stores.roles import ROLE, STS_ENDPOINT

_DATABASE_TYPES = ("jdbc", "postgres", "postgresql", "mysql", "mariadb", "mssql", "oracle", "redshift")
_S3_TYPES = ("aws", "s3", "s3a")
_S3_HINTS = {"aws_access_key_id", "aws_secret_access_key", "endpoint_url", "region_name", "secret"}
_S3_PASSED_ON = ("config_kwargs", "s3_additional_kwargs", "requester_pays")
# The fsspec names of the login and the password, where a protocol takes them.
_LOGINS = {"ftp": ("username", "password"), "sftp": ("username", "password"), "smb": ("username", "password")}


def storage_credentials(conn_id: str) -> Credentials:
    """Its secrets are hidden from the task's log from now on."""
    connection = find_connection("storage_conn_id", conn_id)
    credentials = _credentials(connection, extras_of(connection))
    hide(credentials)
    return credentials


def hide(credentials: Credentials) -> None:
    for secret in secrets_in(credentials):
        mask_secret(secret)


def _credentials(connection: Connection, extras: dict[str, Any]) -> Credentials:
    kind = (connection.conn_type or "generic").lower()
    is_login = kind == "generic" and connection.login and not {"protocol", *_S3_HINTS} & extras.keys()
    if kind in _DATABASE_TYPES or is_login:
        return {"jdbc": {}}  # a JDBC source reads the connection itself, so its password goes no further
    if kind in _S3_TYPES:
        return {"s3": _s3_options(connection, extras)}
    if kind == GOOGLE_TYPE:
        return {"gcs": gcs_options(connection, extras)}
    if kind in AZURE_TYPES:
        return {"abfs": azure_options(connection, extras)}
    protocols = fsspec.available_protocols()
    if extras and all(name in protocols and isinstance(part, dict) for name, part in extras.items()):
        return {protocol_of(f"{name}://"): _with_hosts(connection, part) for name, part in extras.items()}
    protocol = protocol_of(f"{extras.pop('protocol', kind)}://")
    if protocol == "s3" or (protocol == "generic" and _S3_HINTS & extras.keys()):
        return {"s3": _s3_options(connection, extras)}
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
    scheme = parts.scheme or (connection.schema if connection.schema in WEB else "")
    address = parts.netloc.rpartition("@")[2]
    if connection.port and not address.rpartition(":")[2].isdigit():
        address += f":{connection.port}"
    return f"{scheme}://{address}" if scheme else address


def _login(connection: Connection, protocol: str) -> dict[str, Any]:
    if protocol in _LOGINS:
        fields = zip(_LOGINS[protocol], (connection.login, connection.password), strict=True)
        return {name: value for name, value in fields if value}
    if connection.password:
        raise ConfigurationError(
            f"The password of connection {connection.conn_id!r} would go unused. For S3, give the connection "
            "the type 'aws'; for another store, put its fsspec options in the extra."
        )
    return {}


def _s3_options(connection: Connection, extras: Mapping[str, Any]) -> dict[str, Any]:
    client = dict(extras.get("client_kwargs", {}))
    given = {
        **client,
        **extras.get("session_kwargs", {}),
        **extras,
        **extras.get("service_config", {}).get("s3", {}),
    }

    def first(*names: str) -> Any:
        return next((given[name] for name in names if name in given), None)

    for name in ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "endpoint_url"):
        client.pop(name, None)
    client |= _present(region_name=first("region_name", "region"), verify=first("verify"))
    options = _present(
        key=connection.login or first("aws_access_key_id", "key"),
        secret=connection.password or first("aws_secret_access_key", "secret"),
        token=first("aws_session_token", "session_token", "token"),
        profile=first("profile_name", "profile"),
        anon=as_bool("anon", given.get("anon", False)) or None,
        endpoint_url=_endpoint(connection, first("endpoint_url", "host")),
        client_kwargs=client or None,
        **{name: given.get(name) for name in _S3_PASSED_ON},
    )
    if options.get("config_kwargs", {}).get("signature_version") == "unsigned":
        options["anon"] = True
    if reason := _needs_hook(options, given):
        options.pop("profile", None)  # only the hook's host needs it
        return options | _hooks_keys(connection.conn_id, reason)
    options |= _role(connection.conn_id, given)
    _check_identity(connection.conn_id, options, given)
    return options


def _role(conn_id: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """As Airflow's hook assumes it. That never sends a request for STS to the endpoint_url of S3."""
    if "role_arn" not in given:
        return {}
    name = re.sub(r"[^\w+=,.@-]+", "-", f"airflow_{conn_id.lower()}", flags=re.ASCII)[:64]
    role = {"RoleSessionName": name, **given.get("assume_role_kwargs", {}), "RoleArn": given["role_arn"]}
    endpoint = given.get("service_config", {}).get("sts", {}).get("endpoint_url")
    return _present(**{ROLE: role, STS_ENDPOINT: endpoint})


def _needs_hook(options: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """What in this connection only Airflow's hook can turn into keys."""
    if "role_arn" in given:
        if (method := given.get("assume_role_method", "assume_role")) != "assume_role":
            return method
    elif {"key", "profile", "anon"} & options.keys() or as_bool("ambient", given.get("ambient", False)):
        return None
    return "[aws] session_factory" if conf.get("aws", "session_factory", fallback=None) else None


def _hooks_keys(conn_id: str, reason: str) -> dict[str, Any]:
    with from_hook(conn_id, "amazon", reason):
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

        keys = AwsBaseHook(aws_conn_id=conn_id, client_type="s3").get_credentials()
    return {"key": keys.access_key, "secret": keys.secret_key, "token": keys.token}


def _present(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _endpoint(connection: Connection, url: str | None) -> str | None:
    url = url or (connection.host and connection.host + (f":{connection.port}" if connection.port else ""))
    if url and not url.startswith(("http://", "https://")):
        raise ConfigurationError(
            f"The S3 endpoint of connection {connection.conn_id!r} must start with https:// or http://. "
            'Write it in the extra, as in {"endpoint_url": "https://minio:9000"}, and leave the host empty.'
        )
    return url or None


def _check_identity(conn_id: str, options: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Where s3fs lacks keys it takes whatever identity the host has, without a word."""
    keys = {"key", "secret"} & options.keys()
    is_keyless = {"profile", "anon", ROLE} & options.keys() or as_bool("ambient", given.get("ambient", False))
    if len(keys) == 1 or not (keys or is_keyless):
        raise ConfigurationError(
            f"The connection {conn_id!r} needs an access key id as its login and a secret access key as its "
            f"password, and it has {'only one of them' if keys else 'neither'}. To use each host's own "
            'identity instead, put {"ambient": true} in its extra; for a public bucket, {"anon": true}.'
        )
