"""Trainings and their models in a real MLflow server. MLFLOW_TEST_OUTAGE sets the seconds that it is down."""

import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, Asset, task

from airflow_torch import PublishOperator, load_predictor
from airflow_torch.errors import SignalError, UserCodeError
from airflow_torch.hooks.mlflow_tracking import describe_run
from airflow_torch.hooks.task_state import TaskKey
from airflow_torch.metrics.history import HistorySink, write_history
from airflow_torch.metrics.mlflow import tracker
from airflow_torch.metrics.mlflow.record import Ending
from airflow_torch.metrics.mlflow.sender import RunSender
from airflow_torch.metrics.mlflow.server import MlflowError, Server
from airflow_torch.metrics.sink import Records
from airflow_torch.storage.location import Location
from tests.support.assets import FakeAsset
from tests.support.datasets import write_dataset
from tests.support.mlflow import NEVER_THE_SAME, PYTHON, TOKEN, held_at, points_in, running_mlflow
from tests.support.predict import FEATURES, NEW, PAST
from tests.support.prepare import run_prepare
from tests.support.servers import eventually
from tests.support.training import Task, history

pytestmark = pytest.mark.slow

WRITES_METRICS = """
    import json, os, pathlib
    pathlib.Path(os.environ["AIRFLOW_TORCH_OUTPUT"], "metrics.json").write_text('{"valid": {"top@5": 0.5}}')
"""
FINISHED = Ending("FINISHED", is_last=True)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with running_mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def experiment(request):
    return request.node.name


def test_a_training_killed_twice_while_the_server_stops_is_one_run_with_its_history(
    mlflow, experiment, tmp_path
):
    args = ["--lr", "0.1", "--api-key", "not-for-mlflow", "--tokenizer=gpt2-large"]
    training = Task(
        tmp_path, NEVER_THE_SAME, args=args, mlflow_conn_id="mlflow", mlflow_experiment=experiment
    )
    for step in (15, 27, 35):
        (tmp_path / f"hold-{step}").touch()

    # The task is killed with its rank, with steps beyond its checkpoint in the workspace.
    first = training.start(as_retry=True)
    rank = held_at(tmp_path, 15)
    eventually(lambda: mlflow.last_step(experiment) == 9, (tmp_path / "task.log").read_text)
    first.kill()
    first.wait()
    os.kill(rank, 9)
    (tmp_path / "hold-15").unlink()
    mlflow.stop()
    stopped_at = time.monotonic()

    with ThreadPoolExecutor(1) as pool:
        try:
            # Then a rank, and the try ends with no server to tell.
            second = pool.submit(training.retry)
            os.kill(held_at(tmp_path, 27), 9)
            with pytest.raises(SignalError):
                second.result()
            (tmp_path / "hold-27").unlink()
            third = pool.submit(training.retry)
            held_at(tmp_path, 35)
            time.sleep(max(0, stopped_at + float(os.environ.get("MLFLOW_TEST_OUTAGE", 0)) - time.monotonic()))
            mlflow.start()
            eventually(lambda: mlflow.last_step(experiment) == 29, lambda: training.log)
            assert [run["status"] for run in mlflow.runs(experiment)] == ["RUNNING"]
        finally:
            for hold in tmp_path.glob("hold-??"):
                hold.unlink()
        result = third.result()

    [run] = mlflow.runs(experiment, "ALL")
    assert (run["run_id"], run["status"], result["resumed_from"]) == (result["mlflow_run_id"], "FINISHED", 20)
    assert mlflow.history(run["run_id"]) == points_in(history(result))
    assert [row["step"] for row in history(result)] == list(range(1, 41))
    assert run["params"].items() >= {"lr": "0.1", "api-key": "***", "tokenizer": "gpt2-large"}.items()
    assert run["tags"]["airflow.url"].endswith(
        "/dags/dag/runs/manual__2026-01-01T00%3A00%3A00%2B00%3A00/tasks/train"
    )
    stored = b"".join(file.read_bytes() for file in (tmp_path / "workspace").rglob("*") if file.is_file())
    assert TOKEN not in f"{stored}{training.log}{result}"
    assert not list((tmp_path / "workspace/mlflow-unsent").rglob("*.json"))


def test_what_a_hanging_server_has_missed_is_sent_by_the_next_task(mlflow, experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "_SILENCE_SECONDS", 0.5)
    arguments = {"mlflow_conn_id": "mlflow", "mlflow_experiment": experiment}
    first = Task(tmp_path, WRITES_METRICS, **arguments)
    with mlflow.hanging():
        result = first.run()
    assert (result["metrics"], result["mlflow_run_id"]) == ({"valid/top@5": 0.5}, None)
    assert "It waits in" in first.log
    shutil.rmtree(tmp_path / "workspace/runs")  # as a cleanup may
    monkeypatch.undo()

    with pytest.raises(UserCodeError):
        Task(tmp_path, "raise SystemExit(1)", run_id="later", **arguments).run()

    missed, failed = mlflow.runs(experiment)
    assert (missed["status"], failed["status"]) == ("FINISHED", "FAILED")
    assert mlflow.history(missed["run_id"]) == [(0, "valid/top_5", 0.5)]


class Trained:
    """A run folder that is written as rank 0 would."""

    def __init__(self, mlflow, experiment, folder, map_index=-1):
        self.folder, self.api = Location.parse(folder / f"runs/dag/run/train@{map_index}/1"), mlflow.api
        self.record = describe_run(TaskKey("dag", "run", "train", map_index), experiment, {})
        self.record.write(self.folder)
        self.attempt = 0

    def log(self, steps, value, fit="", names=("loss",)):
        self.attempt += 1
        sink = HistorySink(self.folder / fit if fit else self.folder, self.attempt)
        sink.resume(steps[0] - 1)
        times = [1000.0 * self.attempt + step for step in steps]
        sink.write(Records(list(steps), times, [dict.fromkeys(names, value)] * len(steps), list(names)))
        sink.flush()

    def send(self, ending=None):
        (sender := RunSender(self.api, self.record, self.folder)).send(ending)
        return sender.run_id

    def points(self):
        write_history(self.folder)
        return points_in(history({"uri": self.folder.uri}))


@pytest.mark.parametrize(("value", "is_same_run"), [(1.0, True), (2.0, False)])
def test_a_training_without_checkpoints_is_shown_and_only_other_values_replace_its_run(
    mlflow, experiment, tmp_path, value, is_same_run
):
    trained = Trained(mlflow, experiment, tmp_path)
    trained.log(range(1, 31), 1.0)
    before = trained.send()
    assert len(mlflow.history(before)) == 29

    trained.log(range(1, 41), value)
    after = trained.send(FINISHED)

    assert ([run["run_id"] for run in mlflow.runs(experiment)], after == before) == ([after], is_same_run)
    assert mlflow.history(after) == trained.points()


def test_a_copy_that_another_task_has_sent_and_removed_leaves_the_run_alone(mlflow, experiment, tmp_path):
    trained = Trained(mlflow, experiment, tmp_path)
    trained.log(range(1, 4), 1.0)
    run_id = trained.send(FINISHED)
    trained.folder.remove()

    trained.send(FINISHED)

    assert [run["run_id"] for run in mlflow.runs(experiment)] == [run_id]


def test_later_fits_and_more_points_than_a_batch_holds_are_sent_once(mlflow, experiment, tmp_path):
    trained = Trained(mlflow, experiment, tmp_path)
    trained.log(range(1, 601), 1.0, names=("loss", "lr"))
    trained.log(range(1, 6), 2.0, "fit-2")
    (trained.folder / "checkpoints/fit-1/checkpoint-550/receipt.json").write_json({})
    (trained.folder / "checkpoints/fit-2/try-1-1-step-2/rank-0-of-1.json").write_json({})
    (trained.folder / "checkpoints/fit-2/try-1-2-step-4/rank-0-of-2.json").write_json({})
    assert len(mlflow.history(trained.send())) == 2 * 549 + 1

    trained.send(ending := Ending("FINISHED", is_last=True, metrics={"loss": 2.0}))

    later = [(step, "fit-2/loss", 2.0) for step in range(1, 6)]
    assert mlflow.history(trained.send(ending)) == sorted(trained.points() + later)


def test_mapped_tasks_that_begin_at_once_get_one_parent(mlflow, experiment, tmp_path, monkeypatch):
    sweep = [Trained(mlflow, experiment, tmp_path, index) for index in range(3)]
    all_found_none, post = threading.Barrier(3), Server.post

    def racing(server, path, **fields):
        if fields.get("run_name") == "train run":
            all_found_none.wait(30)
        return post(server, path, **fields)

    monkeypatch.setattr(Server, "post", racing)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(Trained.send, sweep))
    for one, status in zip(sweep, ("FAILED", "FINISHED", "FINISHED"), strict=True):
        [parent] = [run for run in mlflow.runs(experiment) if run["run_name"] == "train run"]
        assert parent["status"] == "RUNNING"
        one.send(Ending(status, is_last=True))

    runs = {run["run_name"]: run for run in mlflow.runs(experiment)}
    assert runs.pop("train run")["status"] == "FAILED"
    assert [run["tags"]["mlflow.parentRunId"] for run in runs.values()] == [parent["run_id"]] * 3


SCORES = """
import importlib.util, json, sys
import mlflow, pandas

assert importlib.util.find_spec("airflow_torch") is None
model = mlflow.pyfunc.load_model("models:/fares@champion")
print(model.predict(pandas.read_json(sys.argv[1]).set_index("id")).to_json())
signature = model.metadata.signature
print(json.dumps([signature.outputs.to_dict(), signature.inputs.input_names()]))
"""


def libraries_of_the_runtime(folder):
    """Links to those that the server's environment lacks."""
    folder.mkdir()
    for name in (
        "torch",
        "torchgen",
        "sympy",
        "mpmath",
        "fsspec",
        "pathspec",
        "psutil",
        "safetensors",
        "xxhash",
    ):
        (folder / name).symlink_to(Path(find_spec(name).origin).parent)
    return str(folder)


def test_a_functions_model_is_registered_once_and_scores_where_this_package_is_not(
    mlflow, experiment, tmp_path, monkeypatch
):
    def train(width, options, unused=None):
        import torch

        from airflow_torch import training

        class Net(torch.nn.Module):
            def __init__(self, fitted, width):
                super().__init__()
                self.zones = torch.nn.Embedding(fitted["zones"].cardinalities[0], width)
                self.layer = torch.nn.Linear(fitted["x"].width + width, 1)

            def forward(self, x, zones):
                return self.layer(torch.cat([x, self.zones(zones[:, 0])], dim=1)).squeeze(1)

        with training.start() as run:
            fitted = run.loader("train", batch_size=8).features
            run.log(loss=0.5)
            run.save_model(Net(fitted, width), build=Net, build_kwargs={"width": width})

    rows = write_dataset(tmp_path, {"train": PAST}, kind="parquet").uri
    dataset = run_prepare(tmp_path, rows, features={name: FEATURES[name] for name in ("x", "zones", "fare")})
    shared = {"workspace": str(tmp_path), "mlflow_conn_id": "mlflow", "mlflow_experiment": experiment}
    with DAG("dag", default_args=shared) as dag:
        trainer = task.torchrun(dataset=dataset)(train)(3, {"password": "not-for-mlflow", "lr": 0.1}).operator
    dag.fileloc = str(tmp_path / "dags" / "dag.py")
    (tmp_path / "dags").mkdir()
    ti = SimpleNamespace(dag_id="dag", run_id="run", task_id="train", map_index=-1, try_number=1)
    result = trainer.execute({"ti": ti})
    [run] = mlflow.runs(experiment)
    assert run["params"].items() >= {"width": "3", "options.lr": "0.1", "options.password": "***"}.items()

    asset, post, environment = FakeAsset(monkeypatch), Server.post, dict(os.environ)
    rule = {"model": result, "metric": "loss", "mode": "min", "outlets": [Asset("fares")]}
    publish = PublishOperator(
        task_id="publish", mlflow_conn_id="mlflow", mlflow_model="fares", mlflow_alias="champion", **rule
    )

    def losing_the_answer(server, path, **fields):
        answer = post(server, path, **fields)
        if path == "model-versions/create":
            raise MlflowError("The answer is lost.")
        return answer

    monkeypatch.setattr(Server, "post", losing_the_answer)
    with pytest.raises(MlflowError, match="is lost"):
        asset.run(publish, 1)
    assert asset.events == []
    registered = asset.run(publish, 1)["mlflow"]

    assert registered == {"name": "fares", "version": 1, "alias": "champion", "model_uri": "models:/fares/1"}
    [version] = mlflow.api.get("model-versions/search")["model_versions"]
    assert (version["run_id"], dict(os.environ)) == (run["run_id"], environment)

    (frame := NEW.to_pandas().iloc[::-1]).to_json(tmp_path / "rows.json", orient="records")
    expected = load_predictor(result).predict(frame)["prediction"].to_pylist()
    shutil.rmtree(tmp_path / "runs")
    env = {
        "PYTHONPATH": libraries_of_the_runtime(tmp_path / "libraries"),
        "MLFLOW_TRACKING_URI": mlflow.url,
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    command = [PYTHON, "-c", SCORES, tmp_path / "rows.json"]
    done = subprocess.run(command, env=env, cwd=tmp_path / "dags", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    scored, signature = done.stdout.splitlines()[-2:]
    assert json.loads(scored)["prediction"] == pytest.approx(
        dict(zip(map(str, frame["id"]), expected, strict=True)), abs=1e-6
    )
    assert json.loads(signature) == [
        [{"type": "float", "name": "prediction", "required": True}],
        ["km", "seats", "zone", "month", "fare"],
    ]
