"""The package as users install it, away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.airflow_cli import CHECKOUT, new_home, run_dag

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


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", *arguments, "-q", "--no-deps", "--no-build-isolation"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.long)])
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
