"""Turns an Airflow connection, and a table or a query, into the options of Spark's JDBC reader."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from airflow.sdk import Connection

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections import read_extras, register_secrets
from airflow_torch.masking import secrets_in_options
from airflow_torch.storage.stores.base import options_as_text

_URLS = {
    "postgres": "jdbc:postgresql://{address}/{database}",
    "postgresql": "jdbc:postgresql://{address}/{database}",
    "redshift": "jdbc:redshift://{address}/{database}",
    "mysql": "jdbc:mysql://{address}/{database}",
    "mariadb": "jdbc:mariadb://{address}/{database}",
    "mssql": "jdbc:sqlserver://{address};databaseName={database}",
    "oracle": "jdbc:oracle:thin:@//{address}/{database}",
}
# Java does not find a driver in spark.jars by itself.
_DRIVERS = {
    "postgresql": "org.postgresql.Driver",
    "redshift": "com.amazon.redshift.Driver",
    "mysql": "com.mysql.cj.jdbc.Driver",
    "mariadb": "org.mariadb.jdbc.Driver",
    "sqlserver": "com.microsoft.sqlserver.jdbc.SQLServerDriver",
    "oracle": "oracle.jdbc.OracleDriver",
}
_PASSWORD_IN_URL = re.compile(r"[?&;:](\w*password|pwd)=|//[^/@;?]*:[^/@;?]*@|:thin:[^@/]+/", re.IGNORECASE)
_SERVERS = re.compile(r"(?://|@(?!//))([^/;?]+)")
# Without it, some drivers hold the whole result in memory.
_DEFAULTS = {"fetchsize": "10000"}


def jdbc_options(
    connection: Connection | None,
    url: str | None,
    table: str | None,
    sql: str | None,
    given: Mapping[str, str],
) -> dict[str, str]:
    """`given` are the user's options, named in lower case. Secrets are hidden from the log from now on."""
    options = _DEFAULTS | (_settings(connection) if connection else {}) | dict(given)
    register_secrets(*secrets_in_options(options))
    options["url"] = _check_url(url or options.get("url") or (_url(connection) if connection else None))
    if connection:
        _check_server(connection, options["url"])
    if driver := _DRIVERS.get(options["url"].split(":")[1]):
        options.setdefault("driver", driver)
    rows = {"table": table, "sql": sql, **{name: options.pop(name, None) for name in ("dbtable", "query")}}
    if len(named := [name for name, value in rows.items() if value]) != 1:
        raise ConfigurationError(
            f"A JDBC source needs exactly one of table and sql; found {' and '.join(named) or 'none'}."
        )
    text = str(rows[named[0]])
    # Unlike Spark's option query, this form allows partitionColumn, and a comment on the last line.
    is_query = named[0] in ("sql", "query")
    return options | {"dbtable": f"({text.strip().rstrip(';')}\n) source_rows" if is_query else text}


def _settings(connection: Connection) -> dict[str, str]:
    extras = read_extras(connection)
    settings: dict[str, Any] = {name: value for name, value in extras.items() if name.startswith("ssl")}
    settings |= {"driver": extras.get("driver_class"), **extras.get("jdbc_options", {})}
    settings |= {"user": connection.login, "password": connection.password}
    return {name: text for name, text in options_as_text(settings).items() if text}


def _url(connection: Connection) -> str | None:
    host = connection.host or ""
    if host.startswith("jdbc:"):
        return host
    if not host or connection.conn_type not in _URLS:
        return None
    address = f"{host}:{connection.port}" if connection.port else host
    return _URLS[connection.conn_type].format(address=address, database=quote(connection.schema or ""))


def _check_server(connection: Connection, url: str) -> None:
    """A URL may choose another database or other settings, but the login stays with its server."""
    host = connection.host or ""
    own = host if host.startswith("jdbc:") else f"//{host}:{connection.port or ''}"
    (name, port), (asked_name, asked_port) = _server(own), _server(url)
    if host and (name != asked_name or (port and asked_port and port != asked_port)):
        raise ConfigurationError(
            f"The JDBC URL names the server {asked_name}{asked_port and ':'}{asked_port}, and the login of "
            f"connection {connection.conn_id!r} is for another. Use a connection for that server, or one "
            "with no host."
        )


def _server(url: str) -> tuple[str, str]:
    """The host and the port, which may be empty."""
    found = _SERVERS.search(url)
    address = re.match(r"(\[.*?\]|[^:]*):?(.*)", found[1].lower() if found else "")
    return (address[1], address[2]) if address else ("", "")


def _check_url(url: str | None) -> str:
    if not url or not url.startswith("jdbc:"):
        raise ConfigurationError(
            "A JDBC source needs a URL, 'jdbc:...'. Pass it as source, or set source_conn_id to "
            f"a connection whose host is one, or whose type is one of {', '.join(_URLS)}."
        )
    if _PASSWORD_IN_URL.search(url):
        raise ConfigurationError(
            "A JDBC URL must not hold a password, because URLs appear in logs and in Spark's errors. "
            "Put it in the password of an Airflow connection, and name that in source_conn_id."
        )
    return url
