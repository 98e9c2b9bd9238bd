"""The connection to an MLflow tracking server."""

from urllib.parse import urlsplit

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections import find_connection, read_extras, register_secrets
from airflow_torch.metrics.mlflow.server import Server

_SCHEMES = ("http", "https")


def mlflow_server(conn_id: str) -> Server:
    """As in Airflow's HTTP connections, the scheme is in the host or in the schema."""
    connection = find_connection("mlflow_conn_id", conn_id)
    extras, host, schema = read_extras(connection), connection.host or "", connection.schema or ""
    secret = connection.password or extras.get("token")
    register_secrets(secret and str(secret))
    scheme = next((name for name in (schema, connection.conn_type) if name in _SCHEMES), "http")
    try:
        parts = urlsplit(host if "://" in host else f"{scheme}://{host}")
        port = f":{connection.port}" if connection.port and not parts.port else ""
    except ValueError:
        parts = None
    if not parts or parts.scheme not in _SCHEMES or not parts.hostname or "@" in parts.netloc:
        raise ConfigurationError(
            f"The connection {conn_id!r} needs the host of an MLflow server, such as "
            "https://mlflow.example.com, with any credentials in its login and password."
        )
    path = parts.path if schema in ("", *_SCHEMES) else f"{parts.path.rstrip('/')}/{schema}"  # from a URI
    url = f"{parts.scheme}://{parts.netloc}{port}{path}".rstrip("/")
    return Server(conn_id, url, connection.login or None, secret and str(secret), extras.get("verify", True))
