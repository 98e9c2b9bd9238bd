"""From a connection, however it was typed, to the options of a store or a database."""

from urllib.parse import quote

import pytest

from airflow_torch import RepartitionOperator
from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections.storage import storage_credentials
from airflow_torch.hooks.internals import redact
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.location import Location
from tests.support.stores import SECRET, SECRET_CORE

QUOTED = quote(SECRET, safe="")
ENDPOINT = "http://127.0.0.1:9"
KEYS = {"login": "id", "password": SECRET}
S3 = {"key": "id", "secret": SECRET, "token": "a-token", "endpoint_url": ENDPOINT}
GOOGLE = "google_cloud_platform"
URL = "jdbc:postgresql://127.0.0.1:9/shop"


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
        ({"conn_type": "aws", "login": "id", "extra": {"role_arn": "arn"}}, "only one"),
        (
            {"conn_type": "aws", "extra": {"role_arn": "arn", "assume_role_method": "assume_role_with_saml"}},
            "with_saml.*Install apache-airflow-providers-amazon",
        ),
        ({"conn_type": GOOGLE}, "needs a key.*ambient"),
        ({"conn_type": GOOGLE, "extra": {"key_path": "/absent.json"}}, "key_path.*nor a file"),
        (
            {"conn_type": GOOGLE, "extra": {"key_secret_name": "ml"}},
            "Install apache-airflow-providers-google",
        ),
        ({"conn_type": "wasb", "login": "ours"}, "needs an account key.*ambient"),
        ({"conn_type": "wasb", "password": SECRET}, "names no storage account"),
        ({"conn_type": "adls", "host": "ours", "extra": {"tenant_id": "t"}}, "needs a client id"),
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


def test_a_role_needs_no_keys(connect):
    credentials = storage_credentials(connect({"conn_type": "aws", "extra": {"role_arn": "arn"}}))
    assert credentials == {"s3": {"role": {"RoleArn": "arn", "RoleSessionName": "airflow_c"}}}


def test_a_session_factory_is_asked_only_for_a_connection_that_has_no_identity(connect, monkeypatch):
    monkeypatch.setenv("AIRFLOW__AWS__SESSION_FACTORY", "company.Factory")
    assert storage_credentials(connect({"conn_type": "aws", **KEYS})) == {
        "s3": {"key": "id", "secret": SECRET}
    }
    with pytest.raises(ConfigurationError, match=r"session_factory.*providers-amazon"):
        storage_credentials(connect({"conn_type": "aws"}))


OURS = {"account_name": "ours", "account_host": "ours.blob.core.windows.net"}
ADDRESS = "BlobEndpoint=https://ours.blob.core.windows.net;AccountName=ours"


@pytest.mark.parametrize(
    ("connection", "options"),
    [
        ({"host": "ours", "password": "a-key"}, {"connection_string": f"{ADDRESS};AccountKey=a-key"}),
        (
            {"host": "ours", "extra": {"extra__adls__sas_token": "?sv=1&sig=abc"}},
            {"connection_string": f"{ADDRESS};SharedAccessSignature=sv=1&sig=abc"},
        ),
        (
            {**KEYS, "extra": {"tenant_id": "t", "account_url": "https://ours.dfs.core.windows.net"}},
            OURS | {"client_id": "id", "client_secret": SECRET, "tenant_id": "t"},
        ),
        (
            {"host": "ours", "extra": {"managed_identity_client_id": "id"}},
            OURS | {"managed_identity_client_id": "id", "anon": False},
        ),
        ({"host": "ours", "extra": {"anon": True}}, {"connection_string": ADDRESS}),
    ],
    ids=["key", "signature", "client", "managed", "public"],
)
def test_an_azure_connection_is_for_its_own_account(connect, connection, options):
    credentials = storage_credentials(connect({"conn_type": "adls", **connection}))
    assert locate("abfss://lake@ours.dfs.core.windows.net/a", credentials).options == options
    assert locate("abfss://lake@theirs.dfs.core.windows.net/a", credentials).options == {}


def test_the_keys_of_azure_and_google_are_masked(connect):
    storage_credentials(
        connect({"conn_type": "wasb", "extra": {"connection_string": "AccountKey=azure-key;"}})
    )
    key = {"keyfile_dict": '{"private_key": "google\\\\nkey"}'}
    token = storage_credentials(connect({"conn_type": GOOGLE, "extra": key}))["gcs"]["token"]
    assert token == {"type": "service_account", "private_key": "google\nkey"}
    assert redact("azure-key google\nkey") == "*** ***"


@pytest.mark.parametrize("name", ["azure", "gcs"])
def test_a_providers_connection_opens_its_store(azure, gcs, connect, name):
    store = {"azure": azure, "gcs": gcs}[name]
    locate(f"{store.uri}/connected", storage_credentials(connect(store.connection))).write_bytes(b"1")
    assert Location(f"{store.uri}/connected", store.options).read_bytes() == b"1"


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
