"""Gives deltalake the URI and the options with which it reaches the same files as a Location."""

from urllib.parse import quote

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location, protocol_of
from airflow_torch.storage.stores.base import options_as_text

_SCHEMES = {"s3": "s3", "gcs": "gs", "abfs": "az"}


def deltalake_uri_and_options(location: Location) -> tuple[str, dict[str, str]]:
    """The URI and the `storage_options`. These hold secrets, and S3's keys may expire: so call this on the
    host that reads, each time that it opens the table."""
    if location.is_local:
        return f"file://{quote(location.uri)}", {}
    protocol = protocol_of(location.uri)
    if protocol in ("hdfs", "viewfs"):
        if quote(location.uri, safe="/:=+,@!$&'()") != location.uri:  # it would look for "a%20b"
            raise ConfigurationError(
                f"deltalake cannot open {location}: on HDFS it takes no path with a space, an accent or "
                "another character that a URL would quote. Rename the folder."
            )
        return location.uri, options_as_text(location.options)
    if protocol not in _SCHEMES:
        raise ConfigurationError(
            f"deltalake cannot open {location}: it has no client for {protocol!r}. "
            "Copy the table to a disk, S3, GCS, Azure or HDFS."
        )
    path, options = location.call_store(lambda store: (store.path, store.deltalake_options()))
    return f"{_SCHEMES[protocol]}://{quote(path)}", options_as_text(options)
