import json
from contextlib import suppress

import pytest
from airflow.sdk import Asset
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_torch import PublishOperator
from airflow_torch.errors import ConfigurationError
from airflow_torch.metrics.metrics_file import read_metrics
from airflow_torch.storage.location import Location
from tests.support.assets import FakeAsset
from tests.support.training import Task

SCRIPT = """
import os, sys
open(os.path.join(os.environ["AIRFLOW_TORCH_OUTPUT"], "metrics.json"), "w").write(sys.argv[1])
"""


def publisher(result, folder):
    rule = {"metric": "loss", "mode": "min", "outlets": [Asset("model")]}
    return PublishOperator(task_id="publish", workspace=folder, model=result, **rule)


def test_an_unchanged_script_is_published_by_its_file(tmp_path, monkeypatch):
    asset, result = FakeAsset(monkeypatch), Task(tmp_path, SCRIPT).run(args=['{"loss": 0.25}'])

    asset.run(publisher(result, tmp_path), 1)

    assert asset.events[0].extra["metrics"] == {"loss": 0.25}
    with pytest.raises(AirflowSkipException, match=r"0\.25 does not beat 0\.25"):
        asset.run(publisher(result, tmp_path), 2)


def test_a_file_of_another_kind_does_not_cost_the_training(tmp_path):
    task = Task(tmp_path, SCRIPT)

    assert task.run(args=['{"loss": 1}\n{"loss": 2}'])["metrics"] == {}
    assert "metrics.json is not JSON" in task.log


def test_only_numbers_are_metrics(tmp_path):
    content = {"a": 1, "valid": {"f1": 0.5}, "nan": float("nan"), "huge": 10**400, "name": "x", "ok": True}
    (tmp_path / "metrics.json").write_text(json.dumps(content))

    assert read_metrics(Location(str(tmp_path))) == {"a": 1, "valid/f1": 0.5, "nan": None, "huge": None}


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"{'loss': 1}", "is not JSON"),
        (b"", "is not JSON"),
        (b"\xff\xfe\xfd", "is not JSON"),
        (b"[0.5]", "no JSON object"),
        (b'{"loss": "0.5"}', "'loss' is '0.5', not a number"),
        (b'{"loss": [0.9, 0.5]}', "not a number"),
        (b'{"los": 0.5}', "no metric 'loss'.*'los'"),
        (b"{}", "write metrics.json"),
        (json.dumps(dict.fromkeys(range(1001), 0)).encode(), "limit is 1,000"),
        (b" " * (2 << 20), "limit is 1,048,576"),
    ],
    ids=lambda value: value[:20],
)
def test_publish_says_what_is_wrong_with_the_file(tmp_path, monkeypatch, content, error):
    (tmp_path / "metrics.json").write_bytes(content)
    result = {"uri": str(tmp_path), "output_uri": str(tmp_path), "model_uri": None, "metrics": {}}
    with suppress(ConfigurationError):
        result["metrics"] = read_metrics(Location(str(tmp_path)))

    with pytest.raises(AirflowFailException, match=error):
        FakeAsset(monkeypatch).run(publisher(result, tmp_path), 1)
