"""A Location as Rust's object_store takes it, which is what deltalake opens a table with."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

from fsspec.asyn import sync

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location, protocol_of
from airflow_torch.storage.stores.gcs import ACCESS_TOKEN, CHAIN
from airflow_torch.storage.stores.generic import Store


def object_store_options(location: Location) -> tuple[str, dict[str, str]]:
    """The URI and the `storage_options`. These hold secrets, and S3's keys may expire: so call this on the
    host that reads, each time that it opens the table."""
    if location.is_local:
        return f"file://{quote(location.uri)}", {}
    protocol = protocol_of(location.uri)
    if protocol in ("hdfs", "viewfs"):
        if quote(location.uri, safe="/:=+,@!$&'()") != location.uri:  # it would look for "a%20b"
            raise ConfigurationError(
                f"deltalake cannot open {location}: on HDFS it takes no path with a space, an accent or "
                "another sign that a URL would quote. Rename the folder."
            )
        return location.uri, _as_text(dict(location.options))
    if protocol not in _STORES:
        raise ConfigurationError(
            f"deltalake cannot open {location}: it has no client for {protocol!r}. "
            "Copy the table to a disk, S3, GCS, Azure or HDFS."
        )
    scheme, options_of = _STORES[protocol]
    path, options = location.on_store(lambda store: (store.path, options_of(store, location)))
    return f"{scheme}://{quote(path)}", _as_text(options)


def _s3(store: Store, location: Location) -> dict[str, Any]:
    """botocore finds the keys, so that a role, a profile or the host's own identity is the one s3fs has."""
    fs, client = store.fs, store.fs.s3.meta
    is_amazon = urlsplit(client.endpoint_url).netloc.endswith(".amazonaws.com") and not fs.endpoint_url
    region = client.region_name
    if is_amazon:  # object_store does not follow S3 to a bucket's region
        with suppress(PermissionError):
            region = fs.call_s3("head_bucket", Bucket=store.path.partition("/")[0]).get(
                "BucketRegion", region
            )
    options = {
        "aws_region": "us-east-1" if region in (None, "aws-global") else region,
        "aws_request_payer": fs.requester_pays or None,
        "allow_invalid_certificates": fs.client_kwargs.get("verify") is False or None,
        **({} if is_amazon else _endpoint("aws_endpoint_url", client.endpoint_url)),
    }
    if fs.anon:
        return options | {"aws_skip_signature": True}
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    keys = (fs.key, fs.secret, fs.token) if fs.key else tuple(map(fs.client_kwargs.get, names))
    keys = keys if keys[0] else sync(fs.loop, _current_keys, fs.session)
    return options | dict(zip(names, keys, strict=True))


async def _current_keys(session: Any) -> tuple[str, str, str | None]:
    if (credentials := await session.get_credentials()) is None:
        raise PermissionError("Unable to locate credentials")
    keys = await credentials.get_frozen_credentials()
    return keys.access_key, keys.secret_key, keys.token


def _gcs(store: Store, location: Location) -> dict[str, Any]:
    token = location.options.get("token")
    options = _endpoint("google_base_url", location.options.get("endpoint_url"))
    if not (location.options.get(CHAIN) or ACCESS_TOKEN in location.options):
        if token in (None, "google_default", "cloud"):
            return options
        if token == "anon":
            return options | {"google_skip_signature": True}
        if isinstance(token, dict) and token.get("type") == "service_account":
            return options | {"google_service_account_key": json.dumps(token)}
        if isinstance(token, str) and token.endswith(".json"):
            return options | {"google_application_credentials": token}
    raise ConfigurationError(
        f"deltalake cannot open {location} with the credentials in storage_conn_id. "
        "On GCS it takes a service account's key, or each host's own identity."
    )


def _azure(store: Store, location: Location) -> dict[str, Any]:
    """From adlfs's client, which has read the connection string and the environment."""
    fs, client = store.fs, store.fs.service_client
    endpoint, _, signature = client.url.partition("?")
    options = {"azure_storage_account_name": client.account_name}
    options |= _endpoint("azure_storage_endpoint", endpoint.rstrip("/"))
    if key := getattr(client.credential, "account_key", None):
        return options | {"azure_storage_account_key": key}
    if signature:
        return options | {"azure_storage_sas_key": signature}
    if client.credential is None:
        return options | {"azure_skip_signature": True}
    return options | {
        "azure_client_id": fs.client_id or location.options.get("managed_identity_client_id"),
        "azure_client_secret": fs.client_secret,
        "azure_tenant_id": fs.tenant_id or location.options.get("workload_identity_tenant_id"),
    }


def _endpoint(name: str, url: str | None) -> dict[str, Any]:
    return {name: url, "allow_http": url.startswith("http://") or None} if url else {}


def _as_text(options: dict[str, Any]) -> dict[str, str]:
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in options.items()
        if value is not None
    }


_STORES = {"s3": ("s3", _s3), "gcs": ("gs", _gcs), "abfs": ("az", _azure)}
