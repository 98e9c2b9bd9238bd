"""What goes to MLflow, and where, as far as that needs no server."""

import json
from types import SimpleNamespace

import pytest
import requests
from airflow.sdk import Asset
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from airflow_torch import PublishOperator
from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections.mlflow import mlflow_server
from airflow_torch.hooks.run_parameters import as_parameters
from airflow_torch.metrics.mlflow.runs import valid_name
from airflow_torch.settings.command_line import named_arguments
from tests.support.assets import FakeAsset
from tests.support.predict import saved
from tests.support.training import Task, regression_dataset


@pytest.mark.parametrize(
    ("connection", "url", "header"),
    [
        ("http://localhost:5000", "http://localhost:5000", None),
        ("https://ann:pass-word@localhost/team", "https://localhost/team", "Basic YW5uOnBhc3Mtd29yZA=="),
        (
            {"host": "localhost", "schema": "https", "password": "a-token"},
            "https://localhost",
            "Bearer a-token",
        ),
        ({"host": "https://localhost/team/", "port": 8443}, "https://localhost:8443/team", None),
    ],
)
def test_the_forms_of_a_connection(monkeypatch, connection, url, header):
    text = connection if isinstance(connection, str) else json.dumps({"conn_type": "http", **connection})
    monkeypatch.setenv("AIRFLOW_CONN_MLFLOW", text)

    server = mlflow_server("mlflow")

    request = requests.Request("GET", server.url, auth=server._sign).prepare()
    assert (server.url, request.headers.get("Authorization")) == (url, header)
    assert "pass-word" not in repr(server)


@pytest.mark.parametrize(
    "host", ["", "sqlite:///mlflow.db", "http://ann:pass-word@localhost", "localhost:port"]
)
def test_a_host_that_is_no_server_is_refused(monkeypatch, host):
    monkeypatch.setenv("AIRFLOW_CONN_MLFLOW", json.dumps({"conn_type": "http", "host": host, "port": 1}))

    with pytest.raises(ConfigurationError, match="needs the host of an MLflow server"):
        mlflow_server("mlflow")


def test_a_missing_connection_fails_before_any_training(tmp_path):
    with pytest.raises(AirflowFailException, match="mlflow_conn_id names the connection 'none'"):
        Task(tmp_path, "", mlflow_conn_id="none").run()
    assert not (tmp_path / "workspace/runs").exists()


def test_arguments_become_parameters_without_secrets():
    mask_secret("known-to-airflow")
    args = ["fit", "--lr", 0.1, "--bias", -1, "--amp", "--sizes", 3, 4, "--where", "a=b", "model.depth=2"]
    args += ["--max-tokens=100000", "--hf-token", "hf_abcdef", "--db", "postgres://ann:word@host/db"]
    args += ["--note", "is known-to-airflow", "--other", "also-in-the-env"]

    assert as_parameters(named_arguments(args), {"API_KEY": "also-in-the-env"}) == {
        "args": "fit",
        "lr": "0.1",
        "bias": "-1",
        "amp": "true",
        "sizes": "3 4",
        "where": "a=b",
        "model.depth": "2",
        "max-tokens": "100000",
        "hf-token": "***",
        "db": "postgres://ann:***@host/db",
        "note": "is ***",
        "other": "***",
    }
    nested = {"layers": [1, 2], "stores": [{"secret": "abcdef"}], "client": SimpleNamespace(key="abcdef")}
    assert as_parameters(nested, {}) == {
        "layers": "[1, 2]",
        "stores.0.secret": "***",
        "client": "SimpleNamespace",
    }


@given(st.text("a./@é \n", max_size=8), st.integers(0, 1))
def test_mlflow_takes_every_name_that_we_make(name, is_long):
    from mlflow.utils.validation import path_not_unique, validate_param_and_metric_name

    made = valid_name("a" * 245 * is_long + name)

    assert validate_param_and_metric_name(made)
    assert (path_not_unique(made), len(made) <= 250) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"mlflow_model": None, "mlflow_alias": "champion"}, "pass both mlflow_conn_id and mlflow_model"),
        ({"mlflow_model": "team/fares"}, "a name without"),
        ({"mlflow_alias": "latest"}, "mlflow_alias must be"),
        ({}, r"Save it with run.save_model\(model, build"),
    ],
)
def test_what_cannot_be_registered_is_not_published(tmp_path, monkeypatch, arguments, words):
    monkeypatch.setenv("AIRFLOW_CONN_MLFLOW", "http://127.0.0.1:1")
    model = saved(nn.Linear(3, 1), regression_dataset(tmp_path), tmp_path / "run")
    result = {"uri": str(tmp_path / "run"), "model_uri": model, "metrics": {"loss": 1}}
    arguments = {
        "mlflow_conn_id": "mlflow",
        "mlflow_model": "fares",
        "metric": "loss",
        "mode": "min",
        **arguments,
    }
    publish = PublishOperator(
        task_id="p", workspace=tmp_path, model=result, outlets=[Asset("m")], **arguments
    )

    with pytest.raises(AirflowFailException, match=words):
        (asset := FakeAsset(monkeypatch)).run(publish, 1)
    assert asset.events == []
