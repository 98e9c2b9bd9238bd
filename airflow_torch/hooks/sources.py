"""Turns an operator's arguments into a `Source`: listed files, a table, a query or a database."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections import find_connection
from airflow_torch.hooks.connections.iceberg import catalog_uri, resolve_table
from airflow_torch.hooks.connections.jdbc import jdbc_options
from airflow_torch.settings.arguments import as_int, is_unset
from airflow_torch.sources.delimited.options import MOST_BAD_ROWS
from airflow_torch.sources.listing import Listing, Source, is_operator_result, list_source
from airflow_torch.sources.tables.detect import TableFinder
from airflow_torch.sources.window import narrow_to_window, parse_window
from airflow_torch.spark.settings import as_spark_conf
from airflow_torch.storage.credentials import Credentials
from airflow_torch.storage.location import Location


@dataclass(frozen=True, kw_only=True)
class SourceArguments:
    """Those of `SourceOperator`, rendered. Text that is not set is None."""

    source: Any
    source_conn_id: str | None
    storage_conn_id: str | None
    table: str | None
    sql: str | None
    format: str | None
    options: Any
    source_schema: str | None
    max_bad_rows: Any
    window: Any = None


def has_splits(source: Any) -> bool:
    return isinstance(source, Mapping) and not is_operator_result(source)


def resolve_source(
    given: SourceArguments, credentials: Credentials, start: Path, workspace: Callable[[], Location]
) -> Source:
    """Relative paths begin at `start`. The workspace is asked for only where files are listed."""
    limit = 0 if is_unset(given.max_bad_rows) else given.max_bad_rows
    max_bad_rows = as_int("max_bad_rows", limit, minimum=0, maximum=MOST_BAD_ROWS)
    options = {name.lower(): value for name, value in as_spark_conf("options", given.options).items()}
    window = parse_window(given.window)
    if catalog := catalog_uri(given.source_conn_id, given.table, given.format):
        parts = {None: catalog}
    elif jdbc := _database_options(given, options, storage_is_database="jdbc" in credentials):
        _check_no_window(window, "a database")
        return Source(jdbc=jdbc, max_bad_rows=max_bad_rows)
    elif _check_exactly_one(given) != "source":
        _check_no_window(window, "table or sql")
        return Source(table=given.table, sql=given.sql, options=options, max_bad_rows=max_bad_rows)
    else:
        parts = given.source if has_splits(given.source) else {None: given.source}
    tables = TableFinder()

    def list_part(part: Any) -> list[Listing]:
        names = part if isinstance(part, list | tuple) else [part]
        return list_source(
            [resolve_table(name, credentials) for name in names],
            start=start,
            format_name=given.format,
            credentials=credentials,
            options=options,
            workspace=workspace(),
            tables=tables,
        )

    found: dict[str | None, list[Listing]] = {split: list_part(part) for split, part in parts.items()}
    listings = {split: narrow_to_window(some, window) for split, some in found.items()}
    return Source(
        listings,
        options=options,
        schema=given.source_schema,
        max_bad_rows=max_bad_rows,
        window=window,
        files_outside_window=_count_files(found) - _count_files(listings),
    )


def _count_files(listings: Mapping[str | None, list[Listing]]) -> int:
    return len({entry.location for some in listings.values() for one in some for entry in one.files or ()})


def _check_no_window(window: object, source: str) -> None:
    if window:
        raise ConfigurationError(f"window chooses among files, and has no effect on {source}. Filter in sql.")


def _check_exactly_one(given: SourceArguments) -> str:
    """Which of source, table and sql is set."""
    names = [name for name in ("source", "table", "sql") if not is_unset(getattr(given, name))]
    if len(names) != 1:
        found = " and ".join(names) or "none"
        raise ConfigurationError(f"Pass exactly one of source, table and sql; found {found}.")
    unused = {"table": ("format", "source_schema"), "sql": ("format", "source_schema", "options")}
    for name in unused.get(names[0], ()):
        if not is_unset(getattr(given, name)):
            raise ConfigurationError(f"{name} has no effect on {names[0]}. Leave it out.")
    return names[0]


def _database_options(
    given: SourceArguments, options: dict[str, str], *, storage_is_database: bool
) -> dict[str, str] | None:
    """None where the source is no database."""
    url = None if is_unset(given.source) else str(given.source).strip()
    table, format_name = given.table, (given.format or "").lower()
    is_named = format_name == "jdbc" or (url or "").startswith("jdbc:")
    if given.source_conn_id:
        connection = find_connection("source_conn_id", given.source_conn_id)
    elif storage_is_database and (is_named or url is None):
        connection = find_connection("storage_conn_id", str(given.storage_conn_id))
    elif is_named:
        connection = None
    else:
        return None
    if format_name not in ("", "jdbc"):
        raise ConfigurationError(f"format={given.format!r} has no effect on a database. Leave it out.")
    if given.source_schema:
        options = {"customschema": given.source_schema, **options}
    if url and not url.startswith("jdbc:") and format_name == "jdbc" and table is None:
        url, table = None, url
    return jdbc_options(connection, url, table, given.sql, options)
