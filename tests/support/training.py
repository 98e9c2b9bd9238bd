"""Runs TorchrunOperator in this process, with real torchrun."""

import json
import logging
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import torch
from safetensors.torch import load_file

from airflow_torch import TorchrunOperator
from airflow_torch.node.processes import is_alive
from tests.support.datasets import write_dataset

SCRIPTS = Path(__file__).parents[1] / "scripts"


class Task:
    """One task instance. Each `run` is a try."""

    def __init__(self, folder, source=None, *, run_id="manual__2026-01-01T00:00:00+00:00", **arguments):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.arguments = {"task_id": "train", "workspace": str(self.folder / "workspace"), **arguments}
        self.context = {"ti": SimpleNamespace(dag_id="dag", run_id=run_id, task_id="train", map_index=-1)}
        self.lines = []
        if source is not None:
            self.write(source)

    def write(self, source):
        """The ranks work in a copy of the folder. `<folder>` in the source is the path of the real one."""
        script = self.folder / "train.py"
        script.write_text(textwrap.dedent(source).replace("<folder>", str(self.folder)))
        self.arguments["script"] = str(script)

    def run(self, **changes):
        logger = logging.Logger("task")
        logger.addHandler(handler := logging.Handler())
        handler.emit = lambda record: self.lines.append(record.getMessage())
        logger.addHandler(logging.StreamHandler())
        logging_here = type("TorchrunOperator", (TorchrunOperator,), {"log": logger})
        self.operator = logging_here(**{**self.arguments, **changes})
        self.lines.clear()
        return TorchrunOperator.execute.__wrapped__(self.operator, self.context)

    def retry(self, **changes):
        """The next try, as Airflow makes it by itself."""
        self._count_try()
        return self.run(**changes)

    def _count_try(self):
        ti = self.context["ti"]
        ti.try_number, ti.max_tries = getattr(ti, "try_number", 0) + 1, getattr(ti, "max_tries", 9)

    def clear(self, **changes):
        """The next try, after a person has cleared the task."""
        self.context["ti"].max_tries += 1
        return self.retry(**changes)

    def start(self, *, as_retry=False):
        """A try in a process of its own, whose log is task.log."""
        if as_retry:
            self._count_try()
        (self.folder / "arguments.pickle").write_bytes(pickle.dumps((self.arguments, self.context)))
        with (self.folder / "task.log").open("w") as log:
            command = [sys.executable, "-um", __name__, self.folder]
            return subprocess.Popen(command, cwd=SCRIPTS.parents[1], stdout=log, stderr=log)

    @property
    def log(self):
        return "\n".join(self.lines)


class StateStore(dict):
    """For a task's context, where Airflow would keep the tab's report."""

    def set(self, key, value, **_):
        self[key] = value


def regression_rows(rows, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 3))
    packed = pa.FixedSizeListArray.from_arrays(pa.array(x.ravel()), 3)
    return pa.table({"id": np.arange(rows), "x": packed, "y": x @ [1.0, -2.0, 0.5]})


def regression_dataset(workspace, rows=200, **settings):
    return write_dataset(
        workspace, {"train": regression_rows(rows), "valid": regression_rows(37, 1)}, **settings
    ).uri


def history(result):
    return [json.loads(line) for line in Path(result["uri"], "metrics.jsonl").read_text().splitlines()]


def survivors(folder):
    """The ranks of a task in this folder, and all that they have started."""
    found = []
    for process in psutil.process_iter(["cwd", "environ"]):
        places = process.info["cwd"], (process.info["environ"] or {}).get("CONTROL")
        # A rank works in a copy of the folder, whose path ends in the folder's.
        if any(f"{folder}/" in f"{place}/" for place in places) and is_alive(process):
            found.append(process)
    return found


def resumable_task(folder, dataset, **arguments):
    """200 rows make 5 steps an epoch, and 15 in all."""
    task = Task(
        folder, (SCRIPTS / "resumable.py").read_text(), dataset=dataset, **{"nproc_per_node": 2, **arguments}
    )
    (task.folder / "control").mkdir()
    task.arguments["env"] = {"CONTROL": str(task.folder / "control")}
    return task


def plant(folder, rank, step, code):
    """Make a rank of the resumable script run this code once, after that step."""
    (folder / f"control/{rank}-{step}").write_text(code)


def fetched(operator, result, folder):
    """A local copy of a task's workspace, and its result as if it lay there."""
    return fetched_from(operator._workspace(), result, folder)


def fetched_from(workspace, result, folder):
    for file in workspace.files():
        file.location.download(folder / file.location.relative_to(workspace))
    uris = {key: value for key, value in result.items() if key.endswith("uri") and value}
    return result | {key: uri.replace(workspace.uri, str(folder)) for key, uri in uris.items()}


def steps_done(log, rank=0):
    """The steps that the resumable script says it has done, in the order of the log."""
    return [int(step) for step in re.findall(rf"\[rank {rank}\] step done \[(\d+),", log)]


def assert_same_training(result, expected, tolerance=0):
    torch.testing.assert_close(
        load_file(result["model_uri"]), load_file(expected["model_uri"]), rtol=0, atol=tolerance
    )
    assert [row["step"] for row in history(result)] == list(range(1, expected["steps"] + 1))
    if not tolerance:
        assert [row["metrics"] for row in history(result)] == [row["metrics"] for row in history(expected)]


if __name__ == "__main__":
    started = Task(sys.argv[1])
    started.arguments, started.context = pickle.loads(Path(sys.argv[1], "arguments.pickle").read_bytes())
    started.run()
