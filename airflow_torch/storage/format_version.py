"""The version check that every stored format shares."""

from typing import Any

from airflow_torch.errors import ConfigurationError, DamagedDataError


def check_format_version(document: Any, newest: int, uri: str) -> dict[str, Any]:
    """Return a stored document, if this release can read it."""
    if not isinstance(document, dict) or not isinstance(document.get("version"), int):
        raise DamagedDataError(f"{uri} has no format version, so it is damaged or not from airflow-torch.")
    if document["version"] > newest:
        raise ConfigurationError(
            f"{uri} has format version {document['version']}, and this release reads up to {newest}. "
            "Upgrade airflow-torch."
        )
    return document


def stored_fields(document: Any, newest: int, uri: str) -> dict[str, Any]:
    """As `check_format_version`, but without the version, so that they fit a constructor."""
    return {
        name: value
        for name, value in check_format_version(document, newest, uri).items()
        if name != "version"
    }
