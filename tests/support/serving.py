"""Serves a copy of a model from a Python that holds only the runtime."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.airflow_cli import CHECKOUT
from tests.support.cluster import python_with

SERVE = """
import importlib.util, json, sys

model, checkout = sys.argv[1:]


def guard(event, arguments):
    assert event != "open" or not str(arguments[0]).startswith(checkout), arguments


sys.addaudithook(guard)
assert not any(map(importlib.util.find_spec, ["airflow", "pyspark"]))
from airflow_torch import load_predictor

predictor, rows = load_predictor(model), json.load(sys.stdin)
print(json.dumps([predictor.predict(rows).to_pylist(), predictor.predict(rows[-1:]).to_pylist()]))
"""


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", *arguments, "-q", "--no-deps", "--no-build-isolation"], check=True)


def runtime_python(folder, *extras):
    """The runtime's wheel is installed, and what it and these extras of it require is linked from ours."""
    project = tomllib.loads((CHECKOUT / "runtime/pyproject.toml").read_text())["project"]
    lines = [
        *project["dependencies"],
        *(one for name in extras for one in project["optional-dependencies"][name]),
    ]
    python = python_with(folder / "venv", [Requirement(line).name for line in lines])
    pip(sys.executable, "wheel", "--wheel-dir", folder, CHECKOUT / "runtime")
    pip(sys.executable, "--python", python, "install", "--no-compile", *folder.glob("*.whl"))
    return python


def serve_a_copy(folder, model_uri, rows, *, delete, extras=()):
    """The outputs for the rows, sent as JSON, and then for the last one alone.

    The folders in `delete` go first. The checkout's DAG folder cannot, so no file of it may be opened.
    """
    model = shutil.copytree(Path(model_uri).parent, folder / "copy")
    for gone in delete:
        shutil.rmtree(gone)
    assert not Path(model_uri).exists()
    env = {"PATH": os.defpath, "HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    command = [runtime_python(folder, *extras), "-c", SERVE, model, CHECKOUT / "dags"]
    done = subprocess.run(
        command, input=json.dumps(rows), cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    together, alone = json.loads(done.stdout.splitlines()[-1])
    return together + alone
