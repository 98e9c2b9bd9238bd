"""The package as users install it, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pyarrow as pa
import pytest

from airflow_torch import features
from tests.support.airflow_cli import CHECKOUT, new_home, run_dag
from tests.support.datasets import write_dataset
from tests.support.prepare import run_prepare
from tests.support.servers import free_port
from tests.support.serving import pip, runtime_python

DAG_FILE = """
from airflow.sdk import DAG
from airflow_torch import PrepareOperator, RepartitionOperator, TorchrunOperator, features

with DAG("own"):
    rows = RepartitionOperator(task_id="rows", source="points.csv", splits={"train": 0.8, "valid": 0.2})
    shards = PrepareOperator(
        task_id="shards",
        dataset=rows.output,
        features={"x": features.Numeric(["x"]), "y": features.Label("side")},
    )
    TorchrunOperator(task_id="train", script="fit.py", dataset=shards.output, nproc_per_node=2)
"""

SCRIPT = """
import os, torch, airflow_torch
from airflow_torch import training

print("package at", os.path.realpath(airflow_torch.__file__))
with training.start() as run:
    train, valid = run.loader("train", batch_size=8), run.loader("valid", batch_size=8)
    model = run.wrap(torch.nn.Linear(1, train.features["y"].num_classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for batch in train:
        run.backward(torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]))
        run.step(optimizer)
    run.log(accuracy=run.evaluate(valid, lambda b: model(b["x"]).argmax(1) == b["y"]))
    run.save_model(model)
"""

IMPORT_ALL = """
import importlib, importlib.util, pkgutil, airflow_torch

assert not any(map(importlib.util.find_spec, ["airflow", "pyspark"]))
for module in pkgutil.walk_packages(airflow_torch.__path__, "airflow_torch."):
    try:
        importlib.import_module(module.name)
    except ImportError as error:
        print((error.name or str(error)).partition(".")[0])
from airflow_torch import TorchrunOperator
"""
# What the modules behind an extra import.
EXTRAS = {
    "aiobotocore",
    "deltalake",
    "gcsfs",
    "hdfs_native",
    "mlflow",
    "pandas",
    "pyiceberg",
    "requests",
    "torchmetrics",
    "transformers",
    "yarl",
}


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_a_users_own_dag(tmp_path, tmp_path_factory, way):
    # The dependencies are borrowed through a .pth file, which does not pass on the editable install.
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    source = f"git+file://{CHECKOUT}"
    if way == "wheel":
        pip(sys.executable, "wheel", "--wheel-dir", tmp_path, CHECKOUT)
        [source] = tmp_path.glob("*.whl")
    pip(python, "install", "--ignore-installed", source)
    dags = tmp_path / "dags"
    dags.mkdir()
    (dags / "own.py").write_text(DAG_FILE)
    (dags / "fit.py").write_text(SCRIPT)
    (dags / ".airflowignore").write_text("fit.py")
    (dags / "points.csv").write_text("x,side\n" + "".join(f"{x},{'LR'[x > 0]}\n" for x in range(-200, 200)))

    run = run_dag(new_home(tmp_path_factory, dags, python=python), "own")

    assert run.succeeded, run.log
    assert f"package at {packages}" in run.log
    assert (packages / "airflow_torch/py.typed").exists()
    assert run.results["train"]["metrics"]["accuracy"] > 0.9
    assert Path(run.results["train"]["model_uri"]).exists()


def test_the_runtime_asks_for_the_versions_that_the_provider_does():
    provider, runtime = project(CHECKOUT), project(CHECKOUT / "runtime")

    assert set(runtime["dependencies"]) < set(provider["dependencies"])
    assert (
        provider["optional-dependencies"] | runtime["optional-dependencies"]
        == provider["optional-dependencies"]
    )


@pytest.mark.slow
def test_the_runtime_alone_trains_under_plain_torchrun(tmp_path):
    python = runtime_python(tmp_path)
    points = pa.table({"x": range(-200, 200), "side": ["LR"[x > 0] for x in range(-200, 200)]})
    rows = write_dataset(tmp_path / "rows", {"train": points, "valid": points}, kind="parquet")
    encoded = {"x": features.Numeric(["x"]), "y": features.Label("side")}
    prepared = run_prepare(tmp_path / "workspace", rows.uri, features=encoded)
    (tmp_path / "fit.py").write_text(SCRIPT)
    env = os.environ | {
        "AIRFLOW_TORCH_DATASET": prepared["uri"],
        "AIRFLOW_TORCH_OUTPUT": str(tmp_path / "out"),
        "PYTHONPATH": "",
    }

    def run(*arguments):
        return subprocess.run([python, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)

    trained = run(
        "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}", "fit.py"
    )
    imported = run("-c", IMPORT_ALL)

    assert trained.returncode == 0, trained.stderr
    assert f"package at {tmp_path / 'venv'}" in trained.stdout
    assert (tmp_path / "out/model.safetensors").exists()
    [history] = tmp_path.rglob("metrics.jsonl")
    assert json.loads(history.read_text().splitlines()[-1])["metrics"]["accuracy"] > 0.9
    assert "TorchrunOperator needs Airflow" in imported.stderr
    assert set(imported.stdout.split()) <= EXTRAS
