"""Asks an Iceberg catalog, named by a connection, for a table's current metadata file."""

from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Connection

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections import find_connection, read_extras, register_secrets
from airflow_torch.masking import secrets_in_options
from airflow_torch.storage.credentials import Credentials, locate

_SCHEME = "iceberg://"


def catalog_uri(conn_id: str | None, table: str | None, format_name: str | None) -> str | None:
    """None unless these arguments name a table in an Iceberg catalog."""
    if conn_id is None:
        return None
    is_iceberg = (format_name or "").lower() == "iceberg"
    if not is_iceberg and find_connection("source_conn_id", conn_id).conn_type != "iceberg":
        return None
    if table is None:
        raise ConfigurationError("source_conn_id names an Iceberg catalog. Pass table, as 'namespace.name'.")
    return f"{_SCHEME}{conn_id}/{table}"


def resolve_table(name: Any, credentials: Credentials) -> Any:
    """The metadata file for `iceberg://<connection>/<namespace>.<table>`. Anything else stays as it is."""
    if not (isinstance(name, str) and name.startswith(_SCHEME)):
        return name
    from airflow_torch.sources.tables.snapshot import requires_extra

    conn_id, _, table = name.removeprefix(_SCHEME).partition("/")
    with requires_extra("iceberg", name):
        from pyiceberg.catalog import load_catalog
        from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError, NotInstalledError

        from airflow_torch.sources.tables.iceberg_io import LocationIO

    properties = {
        "init_catalog_tables": "false",
        **_properties(find_connection(name, conn_id)),
        "py-io-impl": f"{LocationIO.__module__}.{LocationIO.__name__}",
        LocationIO.LOCATE: lambda uri: locate(uri, credentials),
    }
    try:
        catalog = load_catalog(properties.pop("catalog_name", conn_id), **properties)
        return catalog.load_table(table).metadata_location
    except (NoSuchTableError, NoSuchNamespaceError):
        raise ConfigurationError(
            f"The catalog of connection {conn_id!r} has no table {table!r}. Write it as 'namespace.name'. "
            'A SQL catalog also goes by its own name: set that as "catalog_name" in the extra.'
        ) from None
    except (NotInstalledError, ValueError) as error:
        raise ConfigurationError(f"The catalog of connection {conn_id!r} cannot be opened: {error}") from None


def _properties(connection: Connection) -> dict[str, Any]:
    """The fields mean what they do to Airflow's Iceberg provider, and the extras are pyiceberg's."""
    properties = {"uri": connection.host} if connection.host else {}
    if connection.login and connection.password:
        properties["credential"] = f"{connection.login}:{connection.password}"
    extras = read_extras(connection).items()
    properties |= {name: str(value).lower() if isinstance(value, bool) else value for name, value in extras}
    register_secrets(*secrets_in_options(properties), urlsplit(properties.get("uri", "")).password)
    return properties
