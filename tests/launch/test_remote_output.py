"""How a retry takes over the last try's output on an object store."""

import pytest
from torch import nn

from airflow_torch import training
from airflow_torch.errors import SignalError, UserCodeError
from airflow_torch.launch import resume
from airflow_torch.settings.environment import RunSettings
from airflow_torch.storage.location import Location
from tests.support.training import Task

SAVES_THEN_FAILS = """
    import os, pathlib, torch
    from airflow_torch import training

    output = pathlib.Path(os.environ["AIRFLOW_TORCH_OUTPUT"])
    is_retry = (output / "first").exists()
    assert not (output / "model.safetensors").exists()  # the node has not fetched it
    (output / ("second" if is_retry else "first")).write_text("x")
    with training.start() as run:
        torch.nn.init.ones_((model := torch.nn.Linear(2, 2)).weight)
        run.save_model(model, max_file_bytes=1 if is_retry else 1000)
    assert is_retry
"""
READS_START_FROM = """
    import os, pathlib, torch
    from airflow_torch import training

    with training.start() as run:
        training.load_model(copied := torch.nn.Linear(2, 2), os.environ["AIRFLOW_TORCH_START_FROM"])
        model = run.wrap(torch.nn.Linear(2, 2, device="meta"))
        run.log(copied=copied.weight.sum(), streamed=model.module.weight.sum())
"""


def test_a_retry_goes_on_in_the_same_folder_and_its_model_starts_another(tmp_path, s3, bucket, connect):
    store = {"workspace": bucket.uri, "storage_conn_id": connect(s3.connection)}
    task = Task(tmp_path, SAVES_THEN_FAILS, **store)
    with pytest.raises(UserCodeError):
        task.retry()
    [first] = (file for file in bucket.files() if file.location.name == "first")

    result = task.retry()

    output = Location.parse(result["output_uri"], bucket.options)
    assert output == first.location.parent
    assert result["model_uri"] == f"{output.uri}/model.safetensors.index.json"
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    names = ["features.json", "first", *shards, "model-record.json", "model.safetensors.index.json", "second"]
    assert [file.name for file in output.children()] == names

    later = Task(tmp_path / "later", READS_START_FROM, run_id="later", start_from=output.uri, **store)
    assert later.run()["metrics"] == {"copied": 4, "streamed": 4}


def test_a_try_that_may_still_run_loses_its_way_to_the_output(bucket, monkeypatch):
    monkeypatch.setattr(resume, "stop_and_wait", lambda *_: None)  # it would wait for the silence

    def begin(*, ends):
        """With an agent on another host, or if `ends` is None, with none."""
        attempt = resume.begin_attempt(bucket, {}, 0)
        if ends is not None:
            (attempt.folder / "nodes/0.json").write_json({"ended": ends, "machine": "another"})
        (attempt.output / str(attempt.number)).write_bytes(b"")
        return attempt.output

    outputs = [begin(ends=ends) for ends in (True, None, False, True, True)]
    (outputs[2] / "late").write_bytes(b"")

    assert [output.parent.name for output in outputs] == ["try-1", "try-1", "try-1", "try-4", "try-4"]
    assert [file.name for file in outputs[-1].children()] == list("12345")


def test_an_old_try_saves_no_model(tmp_path, monkeypatch):
    settings = RunSettings(str(tmp_path), str(tmp_path / "output"), "", attempt=1, use_gpus=False)
    monkeypatch.setenv("AIRFLOW_TORCH_SETTINGS", settings.to_json())
    (tmp_path / "owner.json").write_text('{"attempt": 2}')

    with pytest.raises(SignalError, match="newer try"), training.start() as run:
        run.save_model(nn.Linear(1, 1))
    assert not (tmp_path / "output").exists()
