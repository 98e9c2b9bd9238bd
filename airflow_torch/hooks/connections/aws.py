"""Turns an AWS connection into the options of s3fs."""

import re
from collections.abc import Mapping
from typing import Any

from airflow.sdk import Connection

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.compatibility import conf
from airflow_torch.hooks.connections import provider_hook, wants_ambient
from airflow_torch.settings.arguments import as_bool
from airflow_torch.storage.stores.aws_roles import ROLE, STS_ENDPOINT

_PASSED_THROUGH = ("config_kwargs", "s3_additional_kwargs", "requester_pays")


def s3_options(connection: Connection, extras: Mapping[str, Any]) -> dict[str, Any]:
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
    client |= _without_none(region_name=first("region_name", "region"), verify=first("verify"))
    options = _without_none(
        key=connection.login or first("aws_access_key_id", "key"),
        secret=connection.password or first("aws_secret_access_key", "secret"),
        token=first("aws_session_token", "session_token", "token"),
        profile=first("profile_name", "profile"),
        anon=as_bool("anon", given.get("anon", False)) or None,
        endpoint_url=_endpoint(connection, first("endpoint_url", "host")),
        client_kwargs=client or None,
        **{name: given.get(name) for name in _PASSED_THROUGH},
    )
    if options.get("config_kwargs", {}).get("signature_version") == "unsigned":
        options["anon"] = True
    if reason := _hook_only_feature(options, given):
        options.pop("profile", None)  # only the hook's host needs it
        return options | _keys_from_hook(connection.conn_id, reason)
    options |= _role(connection.conn_id, given)
    _check_identity(connection.conn_id, options, given)
    return options


def _role(conn_id: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """As Airflow's hook assumes it. The hook never sends a request for STS to the endpoint_url of S3."""
    if "role_arn" not in given:
        return {}
    name = re.sub(r"[^\w+=,.@-]+", "-", f"airflow_{conn_id.lower()}", flags=re.ASCII)[:64]
    role = {"RoleSessionName": name, **given.get("assume_role_kwargs", {}), "RoleArn": given["role_arn"]}
    endpoint = given.get("service_config", {}).get("sts", {}).get("endpoint_url")
    return _without_none(**{ROLE: role, STS_ENDPOINT: endpoint})


def _hook_only_feature(options: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """What in this connection only Airflow's hook can turn into keys."""
    if "role_arn" in given:
        if (method := given.get("assume_role_method", "assume_role")) != "assume_role":
            return method
    elif {"key", "profile", "anon"} & options.keys() or wants_ambient(given):
        return None
    return "[aws] session_factory" if conf.get("aws", "session_factory", fallback=None) else None


def _keys_from_hook(conn_id: str, reason: str) -> dict[str, Any]:
    with provider_hook(conn_id, "amazon", reason):
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

        keys = AwsBaseHook(aws_conn_id=conn_id, client_type="s3").get_credentials()
    return {"key": keys.access_key, "secret": keys.secret_key, "token": keys.token}


def _without_none(**options: Any) -> dict[str, Any]:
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
    """Where s3fs lacks keys it takes whatever identity the host has, silently."""
    keys = {"key", "secret"} & options.keys()
    is_keyless = {"profile", "anon", ROLE} & options.keys() or wants_ambient(given)
    if len(keys) == 1 or not (keys or is_keyless):
        raise ConfigurationError(
            f"The connection {conn_id!r} needs an access key id as its login and a secret access key as its "
            f"password, and it has {'only one of them' if keys else 'neither'}. To use each host's own "
            'identity instead, put {"ambient": true} in its extra; for a public bucket, {"anon": true}.'
        )
