"""Reads a Spark master and settings from an Airflow connection in any form: fields, a URI or JSON.

Extras not named here, such as `deploy-mode`, are ignored unless they start with `spark.`. A Connect token
belongs in the password, since Airflow neither encrypts nor hides a host.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections import read_extras, register_secrets
from airflow_torch.masking import encoded_forms
from airflow_torch.settings.arguments import as_bool
from airflow_torch.spark.settings import IGNORE_SSL, KEYTAB, PRINCIPAL, as_spark_conf, read_spark_defaults

if TYPE_CHECKING:
    from airflow.sdk import Connection

_STANDALONE_PORT = 7077
_MASTER_WITHOUT_ADDRESS = re.compile(r"yarn|local|local(-cluster)?\[.*\]")
_CONNECT_TYPES = ("spark_connect", "sc")
_CONNECT_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?")
_CONNECT_EXTRAS = ("user_id", "token", "use_ssl", "user_agent", "grpc_max_message_size")
# The fields of the Spark provider's connection form.
_FORM_FIELDS = {
    "queue": "spark.yarn.queue",
    "namespace": "spark.kubernetes.namespace",
    "principal": PRINCIPAL,
}


def read_connection(connection: Connection) -> tuple[str, dict[str, str]]:
    """The master, or the URL of a Spark Connect server, and the settings. Secrets are masked from now on."""
    _check_type(connection)
    extras = _extras(connection)
    conf = {setting: extras[name] for name, setting in _FORM_FIELDS.items() if extras.get(name)}
    conf |= {key: value for key, value in extras.items() if key.startswith("spark.") or key == IGNORE_SSL}
    conf = as_spark_conf(f"The extra of connection {connection.conn_id!r}", conf)
    remote = conf.pop("spark.remote", None)
    host = (connection.host or remote or conf.get("spark.master") or "").strip()
    if not host:
        raise ConfigurationError(
            f"The connection {connection.conn_id!r} has no host. Set it to a Spark master, such as "
            "spark://master:7077, yarn or local[4], or to a Spark Connect server."
        )
    if connection.conn_type in _CONNECT_TYPES or host.startswith("sc://"):
        conf.pop("spark.master", None)  # the server has chosen its own
        conf.pop(PRINCIPAL, None)
        return _connect_url(connection, host, extras), conf
    return _master_url(host.rstrip("/"), connection.port), conf


def read_keytab(connection: Connection | None, conf: Mapping[str, str]) -> bytes | None:
    """The connection's, which the Spark provider keeps in base64. A file that `conf` names wins."""

    def has(settings: Mapping[str, str], key: str) -> bool:
        return key in settings or key.replace("kerberos", "yarn") in settings  # its older name

    text = "" if connection is None else str(_extras(connection).get("keytab") or "")
    encoded = "".join(text.split())
    register_secrets(*encoded_forms([text, encoded]))
    if has(conf, KEYTAB) or not (encoded or has(conf, PRINCIPAL)):
        return None
    known = {**read_spark_defaults(), **conf}
    if not has(known, PRINCIPAL) or not (encoded or has(known, KEYTAB)):
        raise ConfigurationError(
            "Spark needs both a Kerberos principal and its keytab, and has only one. Fill in the Spark "
            f"connection's principal and keytab, or name a keytab file in {KEYTAB}. To use this host's "
            "ticket cache, give neither."
        )
    try:
        return base64.b64decode(encoded, validate=True) or None
    except ValueError:
        raise ConfigurationError(
            "The keytab of the Spark connection must be the output of `base64 <the keytab file>`. "
            f"A file's path goes in the extra {KEYTAB}."
        ) from None


def _check_type(connection: Connection) -> None:
    if connection.conn_type in ("spark", "generic", None, *_CONNECT_TYPES):
        return
    # A scheme cannot hold an underscore, so Airflow finds no type in spark_connect://host.
    found = f"the type {connection.conn_type!r}" if connection.conn_type else "no type"
    raise ConfigurationError(
        f"The connection {connection.conn_id!r} has {found}, and spark_conn_id needs one of type 'spark' or "
        "'spark_connect'. As a URI, these start with spark:// and spark-connect://."
    )


def _extras(connection: Connection) -> dict[str, Any]:
    read_extras(connection)  # refuses what Airflow would take for no extras
    return connection.extra_dejson


def _master_url(host: str, port: int | None) -> str:
    """In a connection typed as a URI, spark:// is taken for the type and the host is left bare."""
    if _MASTER_WITHOUT_ADDRESS.fullmatch(bare := host.removeprefix("spark://")) and not port:
        return bare
    url = host if "://" in host else f"spark://{host}"
    port = port or (_STANDALONE_PORT if url.startswith("spark://") else None)
    return url if port is None or re.search(r":\d+$", url) else f"{url}:{port}"


def _connect_url(connection: Connection, host: str, extras: dict[str, Any]) -> str:
    """SparkConnectHook refuses a pasted URL, and breaks a token that holds a slash."""
    address, _, pasted = host.removeprefix("sc://").partition(";")
    parameters = {name: unquote(value) for name, value in _parameters(pasted).items()}
    parameters |= _parameters(connection.schema or "")  # where Airflow puts the end of a URI
    fields = {"user_id": connection.login, "token": connection.password}
    for given in ({name: extras.get(name) for name in _CONNECT_EXTRAS}, fields):
        parameters |= {name: str(value) for name, value in given.items() if value not in (None, "")}
    for name, value in parameters.items():
        if re.search("token|secret|password|authorization", name, re.IGNORECASE):
            register_secrets(*{value, *encoded_forms([value])})
    if "use_ssl" in parameters:  # pyspark takes any word but "true" for no
        parameters["use_ssl"] = str(as_bool("use_ssl", parameters["use_ssl"])).lower()
    tail = "".join(f";{name}={quote(value, safe='')}" for name, value in sorted(parameters.items()))
    return f"sc://{_connect_address(connection, address.rstrip('/'))}/{tail}"


def _connect_address(connection: Connection, address: str) -> str:
    if address.count(":") > 1 and not address.startswith("["):
        address = f"[{address}]"  # IPv6, whose brackets a URI loses
    if not (match := _CONNECT_ADDRESS.fullmatch(address)):
        raise ConfigurationError(  # not shown, as it may hold a token
            f"The host of connection {connection.conn_id!r} is not that of a Spark Connect server. "
            "Write it as name, name:15002 or sc://name:15002, and put the token in the password."
        )
    port = match[2] or connection.port
    return f"{match[1]}:{port}" if port else match[1]


def _parameters(text: str) -> dict[str, str]:
    return dict(part.split("=", 1) for part in text.split(";") if "=" in part)
