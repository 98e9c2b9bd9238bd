"""Beside real training, on real stores, and in Airflow."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch import open_dataset
from airflow_torch.storage.location import Location
from tests.cleanup.workspaces import EVERYTHING, FunctionTask, Workspace, removed
from tests.support.airflow_cli import new_home, run_dag
from tests.support.servers import eventually
from tests.support.training import Task

SCRIPT = """
import time
from pathlib import Path
import torch
from airflow_torch import training

here = Path("<folder>")
with training.start(seed=0) as run:
    model, seen = torch.nn.Linear(1, 1), 0
    run.resume(model=model)
    for _ in range(2):
        seen += sum(len(batch["n"]) for batch in run.loader(batch_size=4))
        (here / "reading").touch()
        while not (here / "go").exists():
            time.sleep(0.1)
    run.log(seen=seen)
    run.checkpoint()
    run.save_model(model)
"""

DAG_FILE = """
import os
from airflow.sdk import DAG
from airflow_torch import CleanupOperator, PrepareOperator, features

with DAG("tidy", params={"keep": 0}, default_args={"workspace": os.environ["WORKSPACE"]}):
    columns = {"m": features.Column("m")}
    rows = PrepareOperator(task_id="prepare", dataset=os.environ["INPUT"], features=columns)
    rows >> CleanupOperator(task_id="clean", keep_last="{{ params.keep }}", grace_hours=0)
"""


@pytest.mark.slow
def test_cleanup_leaves_the_old_work_that_a_training_task_is_given(workspace, tmp_path):
    old, unused, in_env = (workspace.prepare(number) for number in range(3))
    in_args = workspace.train("yesterday")
    workspace.age(100)
    named = {"args": [f"--init={in_args}/try-1/output/model.safetensors"], "env": {"MORE": in_env["uri"]}}
    task = Task(tmp_path, SCRIPT, dataset=old, collect_stats=True, tensorboard=True, **named)

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(task.run)
        try:
            eventually(lambda: (tmp_path / "reading").exists() or training.done(), lambda: task.log)
            during = workspace.clean(**EVERYTHING)
        finally:
            (tmp_path / "go").touch()
    result = training.result()

    assert removed(during) == {unused["uri"]}
    assert during["kept"]["in_use"] == 4
    assert result["metrics"]["seen"] == 16
    assert Path(result["model_uri"]).exists()
    assert removed(workspace.clean(**EVERYTHING)) == {old["uri"], in_env["uri"], str(in_args), result["uri"]}
    # So cleanup knows the name of every file that training writes.
    assert not workspace.files()


@pytest.mark.slow
@pytest.mark.parametrize("server", ["s3", "hadoop"])
def test_on_a_remote_store(tmp_path, monkeypatch, request, server):
    store = request.getfixturevalue(server)
    monkeypatch.setenv("AIRFLOW_CONN_STORE", store.connection)
    root = Location.parse(f"{store.uri}/cleanup", store.options)
    workspace = Workspace(root.uri, tmp_path, storage_conn_id="store")
    read, old, latest = (workspace.prepare(number)["uri"] for number in range(3))
    published, failed = workspace.train("a", publish=True), workspace.train("b", fail=True)
    (notes := Location.parse(old, store.options) / "train/notes.txt").write_bytes(b"mine")
    assert workspace.clean(keep_last=0, keep_failed_days=0)["kept"]["grace"] == 5

    def work(task):
        settings, before = {**EVERYTHING, "keep_last": 1}, root.files()
        listed = workspace.clean(**settings, dry_run=True)
        assert root.files() == before
        assert workspace.clean(**settings) == {**listed, "dry_run": False}
        assert removed(listed) == {old, failed.uri}
        assert open_dataset(read, store.options).to_arrow()

    workspace.run(FunctionTask, "read", work=work, given=[f"--rows={read}/train"])
    assert removed(workspace.clean(**EVERYTHING)) == {read, latest, published.uri}

    assert notes.read_bytes() == b"mine"
    assert [folder.name for folder in (root / "runs/dag").children()] == ["a"]
    assert (root / "datasets").children() == [notes.parent.parent.parent]
    assert {child.name for child in published.children()} == {
        *("fit-2", "metrics.jsonl", "owner.json", "published.json", "try-1")
    }
    assert not workspace.prepare(1)["reused"]


@pytest.mark.slow
def test_airflow_tells_which_dag_runs_are_live(workspace, tmp_path, tmp_path_factory):
    old = workspace.prepare(0, dag="tidy")
    pq.write_table(pa.table({"m": [1]}), tmp_path / "new.parquet")
    (dags := tmp_path / "dags").mkdir()
    (dags / "tidy.py").write_text(DAG_FILE)
    env = {"WORKSPACE": workspace.uri, "INPUT": str(tmp_path / "new.parquet")}

    run = run_dag(new_home(tmp_path_factory, dags, env=env), "tidy")

    assert run.succeeded, run.log
    assert removed(run.results["clean"]) == {old["uri"]}
    assert run.results["clean"]["kept"]["in_use"] == 1
    assert open_dataset(run.results["prepare"]).rows == {"train": 1}
