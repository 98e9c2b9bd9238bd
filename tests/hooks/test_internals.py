"""Each test fails when a private name of Airflow that hooks/internals.py relies on has moved."""

import inspect
import os
from types import SimpleNamespace

import pytest
from airflow import configuration
from airflow.models.connection import Connection
from airflow.sdk import Asset
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import supervisor, task_runner
from airflow.sdk.execution_time.comms import AssetEventsResult, CommsDecoder, ErrorResponse
from airflow.sdk.log import mask_secret

from airflow_torch.hooks import internals
from airflow_torch.hooks.assets import latest_events


@pytest.fixture
def answer_with(monkeypatch):
    """Stands in for the supervisor, and returns the list of the requests that it gets."""

    def answer_with(reply):
        requests = []
        comms = SimpleNamespace(send=lambda request: requests.append(request) or reply)
        monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", comms, raising=False)
        return requests

    return answer_with


def test_a_task_is_told_by_its_channel_to_the_supervisor(answer_with, monkeypatch):
    assert "CommsDecoder" in str(task_runner.__annotations__["SUPERVISOR_COMMS"])
    assert not internals.is_in_task()
    answer_with(None)
    assert (internals.is_in_task(), internals.has_supervisor_process()) == (True, False)
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", object.__new__(CommsDecoder))
    assert internals.has_supervisor_process()


@pytest.mark.parametrize(
    ("error", "is_missing"), [(ErrorType.VARIABLE_NOT_FOUND, True), (ErrorType.API_SERVER_ERROR, False)]
)
def test_a_failed_server_is_not_taken_for_a_missing_variable(answer_with, error, is_missing):
    answer_with(ErrorResponse(error=error))

    assert internals.is_variable_missing("key") == is_missing


def test_the_events_of_an_asset_that_is_no_inlet_are_asked_for_newest_first(answer_with):
    requests = answer_with(AssetEventsResult(asset_events=[]))

    assert latest_events(Asset("model"), 3) == []
    assert [(one.name, one.limit, one.ascending) for one in requests] == [("model", 3, False)]


def test_a_reference_to_an_asset_is_recognised():
    assert isinstance(Asset.ref(name="model"), internals.AssetRef)


def test_redact_knows_what_was_masked():
    mask_secret("a-dummy-secret-of-this-test")

    assert internals.redact("is a-dummy-secret-of-this-test") == "is ***"


def test_airflow_reads_the_variable_that_opens_its_database():
    before = set(os.environ)
    with internals.allow_database_access():
        [name] = set(os.environ) - before

    assert name not in os.environ
    assert name in inspect.getsource(supervisor) + inspect.getsource(configuration)
    assert callable(Connection.get_connection_from_secrets)
