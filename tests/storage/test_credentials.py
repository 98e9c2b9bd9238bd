"""From a connection, however it was typed, to the options of a store or a database."""

import json
from urllib.parse import quote

import pytest
from airflow.sdk._shared.secrets_masker import redact

from airflow_torch import RepartitionOperator
from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.storage import storage_credentials
from airflow_torch.storage.access import locate
from tests.support.stores import SECRET, SECRET_CORE

QUOTED = quote(SECRET, safe="")
ENDPOINT = "http://127.0.0.1:9"
KEYS = {"login": "id", "password": SECRET}
S3 = {"key": "id", "secret": SECRET, "token": "a-token", "endpoint_url": ENDPOINT}
URL = "jdbc:postgresql://127.0.0.1:9/shop"


@pytest.fixture
def connect(monkeypatch):
    def connect(connection):
        monkeypatch.setenv(
            "AIRFLOW_CONN_C", connection if isinstance(connection, str) else json.dumps(connection)
        )
        return "c"

    return connect


@pytest.mark.parametrize(
    "connection",
    [
        {"conn_type": "aws", **KEYS, "extra": {"endpoint_url": ENDPOINT, "aws_session_token": "a-token"}},
        f"aws://id:{QUOTED}@/?endpoint_url={quote(ENDPOINT, safe='')}&aws_session_token=a-token",
        {"conn_type": "s3", **KEYS, "host": "http://127.0.0.1", "port": 9, "extra": {"token": "a-token"}},
        {"conn_type": "generic", "extra": S3},
        {"conn_type": "generic", "extra": {"s3a": S3}},
    ],
    ids=["json", "uri", "form", "generic", "by protocol"],
)
def test_s3_however_it_was_typed(connect, connection):
    credentials = storage_credentials(connect(connection))
    assert credentials == {"s3": S3}
    assert locate("s3a://bucket/x", credentials).options == S3
    assert locate("hdfs://namenode/x", credentials).options == locate("/x", credentials).options == {}
    assert SECRET_CORE not in redact(f"{SECRET} {QUOTED}")


@pytest.mark.parametrize(
    ("connection", "message"),
    [
        ({"conn_type": "aws"}, "neither.*ambient"),
        ({"conn_type": "aws", "login": "id"}, "only one"),
        ({"conn_type": "aws", **KEYS, "extra": {"role_arn": "arn"}}, "role_arn"),
        ({"conn_type": "aws", **KEYS, "host": "minio"}, "must start with https://"),
        ({"conn_type": "spark", "host": "local"}, "needs one of type 'aws'"),
        ({"conn_type": "postgres", **KEYS}, "is on S3.*source_conn_id"),
    ],
)
def test_nothing_falls_back_to_the_hosts_identity(connect, connection, message):
    with pytest.raises(ConfigurationError, match=message):
        locate("s3://bucket", storage_credentials(connect(connection)))


def test_the_hosts_identity_can_be_asked_for(connect):
    credentials = storage_credentials(connect("aws://?ambient=true&region_name=eu-west-1"))
    assert credentials == {"s3": {"client_kwargs": {"region_name": "eu-west-1"}}}


def source(**arguments):
    return RepartitionOperator(task_id="t", **arguments)._source()


@pytest.mark.parametrize(
    ("connection", "arguments"),
    [
        (f"postgres://id:{QUOTED}@127.0.0.1:9/shop", {"source_conn_id": "c", "table": "trips"}),
        ({"conn_type": "jdbc", "host": URL, **KEYS}, {"storage_conn_id": "c", "table": "trips"}),
        ({"conn_type": "generic", **KEYS}, {"storage_conn_id": "c", "source": URL, "table": "trips"}),
        (
            {"conn_type": "postgres", **KEYS},
            {"storage_conn_id": "c", "format": "jdbc", "options": {"url": URL, "dbtable": "trips"}},
        ),
    ],
    ids=["own connection", "jdbc connection", "url", "options"],
)
def test_a_database_however_it_was_named(connect, connection, arguments):
    connect(connection)
    found = source(**arguments)
    wanted = {"url": URL, "dbtable": "trips", "user": "id", "password": SECRET}
    assert found.jdbc == wanted | {"driver": "org.postgresql.Driver", "fetchsize": "10000"}
    assert SECRET_CORE not in repr(found)


def test_a_database_is_never_sent_the_keys_of_s3(connect):
    conn_id = connect({"conn_type": "aws", **KEYS})
    assert "password" not in source(source=URL, table="trips", storage_conn_id=conn_id).jdbc


@pytest.mark.parametrize(
    "connection",
    [{"conn_type": "postgres", "host": "127.0.0.1", "port": 9}, {"conn_type": "jdbc", "host": URL}],
)
def test_a_databases_login_stays_with_its_server(connect, connection):
    arguments = {"source_conn_id": connect(connection | KEYS), "table": "trips"}
    assert source(source="jdbc:postgresql://127.0.0.1:9/other?ssl=true", **arguments).jdbc["user"] == "id"
    for server in ("127.0.0.2:9", "127.0.0.1:10", "127.0.0.1:9,127.0.0.2:9"):
        with pytest.raises(ConfigurationError, match=f"names the server {server}.*is for another"):
            source(source=f"jdbc:postgresql://{server}/shop", **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": f"{URL}?password={QUOTED}", "table": "t"}, "must not hold a password"),
        ({"source": URL}, "exactly one of table and sql"),
        ({"format": "jdbc", "table": "t"}, "needs a URL"),
        ({"source_conn_id": "absent", "table": "t"}, "source_conn_id names the connection 'absent'"),
    ],
    ids=["password", "no table", "no url", "no connection"],
)
def test_a_wrong_database_source(arguments, message):
    with pytest.raises(ConfigurationError, match=message) as caught:
        source(**arguments)
    assert SECRET_CORE not in str(caught.value)
