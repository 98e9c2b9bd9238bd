"""Which files a row may name. Whoever can write to a remote store must not get to read this host's disk."""

from typing import Any

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import is_unset
from airflow_torch.storage.location import Location, protocol_of, resolve_location

# Listed, since many of fsspec's other protocols open local files: local, zip, tar, git, the caches.
_NETWORK_STORES = (
    *("s3", "gcs", "abfs", "adl", "oci", "oss", "dbfs", "hf"),
    *("hdfs", "viewfs", "webhdfs", "http", "https", "ftp", "sftp", "smb"),
)


def has_remote_rows(dataset: Dataset) -> bool:
    """Whether it lies on another host, or was made from a source that does."""
    return not dataset.folder.is_local or bool(dataset.manifest.details.get("remote_source"))


def parse_folders(argument: Any) -> tuple[Location, ...]:
    names = argument if isinstance(argument, list | tuple) else [argument]
    texts = [str(name) for name in names if not is_unset(name)]
    if not all(text.startswith(("/", "~", "file:")) or "://" in text for text in texts):
        raise ConfigurationError(
            f"prefetch_folders must be an absolute path, or a list of them, not {argument!r}."
        )
    return tuple(map(Location.parse, texts))


def is_allowed(file: Location, folders: tuple[Location, ...]) -> bool:
    """Ask on the host that reads the file: a link counts as its target."""
    if not file.is_local:
        if protocol_of(file.uri) in _NETWORK_STORES:
            return True
        if "::" in file.uri or ".." in file.uri.split("/"):
            return False
    real = resolve_location(file).uri
    return any(real.startswith(f"{resolve_location(folder).uri.rstrip('/')}/") for folder in folders)
