import json
from urllib.parse import quote

import pytest
from pyspark.sql.connect.client.core import DefaultChannelBuilder

from airflow_torch import SparkTorchHook
from airflow_torch.cli.main import main
from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.internals import redact
from tests.support.servers import free_port

TOKEN = "dummy/token+that=must;not be@seen%41"
QUOTED = quote(TOKEN, safe="")


def settings_of(monkeypatch, connection):
    if not isinstance(connection, str):
        connection = json.dumps({"conn_type": "spark_connect", **connection})
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", connection)
    return SparkTorchHook("cluster").settings()


@pytest.mark.parametrize(
    "connection",
    [
        f"spark-connect://ann:{QUOTED}@server:443?use_ssl=True&spark.a=1",
        f"spark-connect://sc://ann:{QUOTED}@server:443?use_ssl=yes&spark.a=1",
        f"sc://ann:{QUOTED}@server:443/;use_ssl=true?spark.a=1",
        {
            "host": "server",
            "port": 443,
            "login": "ann",
            "password": TOKEN,
            "extra": {"use_ssl": True, "spark.a": 1},
        },
        {"host": "server:443/", "extra": {"use_ssl": "true", "user_id": "ann", "token": TOKEN, "spark.a": 1}},
        {
            "host": f"sc://server:443/;token={QUOTED};use_ssl=true",
            "port": 443,
            "login": "ann",
            "extra": {"spark.a": 1},
        },
        {
            "conn_type": "spark",
            "extra": {
                "spark.remote": f"sc://server:443/;token={QUOTED};use_ssl=true;user_id=ann",
                "spark.a": 1,
            },
        },
    ],
    ids=range(7),
)
def test_pyspark_reads_the_same_connect_url_however_it_was_typed(monkeypatch, connection):
    settings = settings_of(monkeypatch, connection)

    channel = DefaultChannelBuilder(settings.master)
    assert (channel.endpoint, channel.userId, channel.token) == ("server:443", "ann", TOKEN)
    assert channel.use_ssl
    assert settings.conf == {"spark.a": "1"}


@pytest.mark.parametrize(
    ("connection", "endpoint"),
    [
        ("sc://server", "server:15002"),
        ("sc://[::1]:7", "[::1]:7"),
        ({"host": "sc://server/"}, "server:15002"),
    ],
)
def test_a_bare_server_needs_nothing_more(monkeypatch, connection, endpoint):
    channel = DefaultChannelBuilder(settings_of(monkeypatch, connection).master)

    assert (channel.endpoint, channel.secure) == (endpoint, False)


def test_a_pasted_token_is_masked_plain_and_quoted(monkeypatch):
    token = "another dummy/token+in=a-host"
    url = settings_of(monkeypatch, {"host": f"sc://server/;token={quote(token, safe='')}"}).master

    assert redact(f"{token} {quote(token)} {url}") == "*** *** sc://server/;token=***"


@pytest.mark.parametrize(
    ("connection", "said"),
    [
        ("spark_connect://server:15002", "start with spark:// and spark-connect://"),
        ({"host": "https://server/dummy-path"}, "Write it as name, name:15002"),
        ({"host": "server", "extra": "{use_ssl: true}"}, "must be a JSON object|cannot find or read"),
        ({"host": "server", "extra": {"use_ssl": "maybe"}}, "use_ssl must be True or False"),
        ({"port": 15002}, "has no host"),
    ],
)
def test_a_mistyped_connection_is_refused_with_the_fix(monkeypatch, connection, said):
    with pytest.raises(ConfigurationError, match=said):
        settings_of(monkeypatch, connection)


def test_doctor_says_at_once_that_nothing_listens(monkeypatch, tmp_path, capsys):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", f"spark-connect://:{QUOTED}@{address}")

    assert main(["doctor", "--workspace", str(tmp_path), "--spark-conn-id", "cluster"]) == 1
    said = capsys.readouterr().out
    assert f"FAIL  spark      Nothing answers at sc://{address} (" in said
    assert "dummy" not in said
