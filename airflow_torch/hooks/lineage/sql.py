"""The names of the tables that a source reads from a database or from Spark's catalog."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from openlineage.common.sql import parse

from airflow_torch.hooks.lineage.names import Name, source_name
from airflow_torch.storage.location import Location

# By JDBC's name: the namespace's scheme, the usual port, the parser's dialect, and the default schema.
_DATABASES = {
    "postgresql": ("postgres", "5432", "postgres", "public"),
    "redshift": ("redshift", "5439", "redshift", "public"),
    "mysql": ("mysql", "3306", "mysql", None),
    "mariadb": ("mysql", "3306", "mysql", None),
    "sqlserver": ("mssql", "1433", "mssql", "dbo"),
    "oracle": ("oracle", "1521", "generic", None),
}
_SERVER = re.compile(
    r"(?://|@(?!//))(?:[^/;?]*@)?(?P<host>\[[^]]*\]|[\w.-]+)(?::(?P<port>\d+))?"
    r"(?:,[^/;?]*)?(?:[/:](?P<database>[^/;?:]+))?"
)
_SPARKS_FUNCTIONS = {"range", "explode", "inline", "stack"}  # the parser takes them for tables


def database_tables(options: Mapping[str, str]) -> Iterator[Name]:
    """`options` are those of Spark's JDBC reader. Of its URL only the server and the database are used."""
    url = options["url"]
    kind = url.split(":")[1]
    scheme, port, dialect, schema = _DATABASES.get(kind, (kind, "", "generic", None))
    found = _SERVER.search(url)
    server = f"{found['host'].lower()}:{found['port'] or port}".rstrip(":") if found else ""
    database = _setting(url, "database(?:Name)?") or (found and found["database"])
    schema = _setting(url, "currentSchema") or (options.get("user") if kind == "oracle" else schema)
    for table in _parse(f"SELECT * FROM {options['dbtable']}", dialect):
        if scheme == "mysql":  # its schemas are its databases
            name = f"{table.schema or database}.{table.name}"
        else:
            parts = [table.database or database, table.schema or schema, table.name]
            if scheme in ("postgres", "redshift"):
                parts[1:] = [_folded(table, "schema") or schema, _folded(table, "name")]
            name = ".".join(filter(None, parts))
        yield Name(f"{scheme}://{server}", unquote(name))


def catalog_tables(sql: str, conf: Mapping[str, str], conn_id: str | None) -> Iterator[Name]:
    """Those of a Spark SQL query. They go by their metastore, if the task's Spark settings name one."""
    for table in _parse(sql, "databricks"):
        if table.schema and "/" in table.name:  # as in parquet.`s3://lake/trips`
            yield source_name(Location.parse(table.name))
        elif table.schema or table.name.lower() not in _SPARKS_FUNCTIONS:
            catalog = None if table.database == "spark_catalog" else table.database
            key = f"spark.sql.catalog.{catalog}.uri" if catalog else "hive.metastore.uris"
            uri = next((value for name, value in conf.items() if name.endswith(key)), "")
            name = f"{table.schema or 'default'}.{table.name}".lower()
            if metastore := re.match(r"thrift://([^,/]+)", uri):
                yield Name(f"hive://{metastore[1]}", name)
            else:
                yield Name(f"spark://{conn_id or 'local'}", f"{catalog}.{name}" if catalog else name)


def _parse(sql: str, dialect: str) -> list[Any]:
    parsed = parse(sql, dialect)
    return parsed.in_tables if parsed else []


def _folded(table: Any, part: str) -> str | None:
    """A name without quotes is stored in lower case."""
    text = getattr(table, part)
    return text if text is None or getattr(table.quote_style, part, None) else text.lower()


def _setting(url: str, name: str) -> str | None:
    found = re.search(rf"[?&;]{name}=([^&;,]+)", url, re.I)
    return found[1] if found else None
