import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from airflow.sdk import Asset
from airflow.sdk.exceptions import AirflowSkipException

from airflow_torch import PublishOperator
from airflow_torch.storage.location import Location
from airflow_torch.workspace import claims
from airflow_torch.workspace.publish import lock_asset
from tests.cleanup.workspaces import Workspace
from tests.support.assets import FakeAsset

FIRST = claims.Claimant("dag", "run", "publish", -1, try_number=1, is_supervised=True)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(claims, "_PAUSE_SECONDS", 0.01)


def gets_through(folder, publisher):
    """While Airflow says that every task runs."""
    deadline = time.monotonic() + 1

    def check_stop():
        if time.monotonic() > deadline:
            raise InterruptedError

    try:
        with lock_asset(Location(str(folder)), "model", publisher, lambda _: True, check_stop):
            return True
    except InterruptedError:
        return False


def test_of_many_at_once_each_gets_its_turn_alone(tmp_path):
    ended, steps = set(), []

    def publish(index):
        me = replace(FIRST, map_index=index)
        with lock_asset(Location(str(tmp_path)), "model", me, lambda who: who not in ended, lambda: None):
            steps.append(index)
        time.sleep(0.02)
        steps.append(index)
        ended.add(me)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(publish, range(16)))

    assert steps[::2] == steps[1::2]
    assert sorted(steps[::2]) == list(range(16))


def test_a_retry_takes_over_its_own_claim_and_the_old_try_cannot_take_it_back(tmp_path):
    assert gets_through(tmp_path, FIRST)
    assert gets_through(tmp_path, replace(FIRST, try_number=2))
    assert not gets_through(tmp_path, FIRST)


@pytest.mark.parametrize("is_supervised", [True, False])
def test_only_a_claim_that_airflow_does_not_watch_ends_with_time(tmp_path, monkeypatch, is_supervised):
    monkeypatch.setattr(claims, "UNSUPERVISED_SECONDS", 0.1)
    assert gets_through(tmp_path, replace(FIRST, is_supervised=is_supervised))

    assert gets_through(tmp_path, replace(FIRST, run_id="another")) != is_supervised


def publish(tmp_path, monkeypatch, loss, extras):
    asset = FakeAsset(monkeypatch)
    for extra in reversed(extras):
        asset.send(extra)
    workspace = Workspace(tmp_path / "workspace", tmp_path)
    run = workspace.train("run")
    model = {"uri": str(run), "model_uri": f"{run}/try-1/output/model.safetensors", "metrics": {"loss": loss}}
    rule = {"metric": "loss", "mode": "min", "outlets": [Asset("model")]}
    workspace.run(PublishOperator, "publish", model=model, workspace=None, **rule)
    return Path(workspace.uri)


def test_with_no_workspace_the_claim_lies_in_the_models(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_IS_K8S_EXECUTOR_POD", "True")

    assert len(list(publish(tmp_path, monkeypatch, 0.1, []).glob("claims/*/*.json"))) == 1


def test_events_without_the_metric_do_not_hide_the_last_model(tmp_path, monkeypatch):
    with pytest.raises(AirflowSkipException, match=r"0\.9 does not beat 0\.1"):
        publish(tmp_path, monkeypatch, 0.9, [*[{}] * 150, {"metrics": {"loss": 0.1}}])
