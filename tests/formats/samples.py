"""Writes a sample of every stored format: `python -m tests.formats.samples tests/formats/vN`.

Run it when a format's version changes. A sample that has been released is never written again.
Those in reports/ are copies from Airflow's state store; tests/ui shows them in the tab.
retried/ is a workspace after the first try of the task that tests/launch/test_retries.py makes of it.
"""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import torch

from airflow_torch import features, open_dataset, training
from airflow_torch.launch.code_snapshot import store_snapshot
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.resume import begin_attempt
from airflow_torch.node.control import Watcher
from airflow_torch.node.events import EventWriter
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint.framework_store import FrameworkStore
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.workspace.runs import TrainingAttempt
from airflow_torch.workspace.usage_marks import Usage
from tests.formats.strategies import SAVED_STEP, on_two_ranks
from tests.support.datasets import write_dataset
from tests.support.prepare import run_prepare

TABLE = pa.table(
    {
        "id": range(40),
        "km": [index / 2 for index in range(40)],
        "zone": ["north", "south", None, "east"] * 10,
        "note": ["late again", "on time"] * 20,
    }
)
FEATURES = {
    "id": features.Column("id"),
    "x": features.Numeric(["km"]),
    "zone": features.Categorical(["zone"]),
    "words": features.Tokens("note"),
    "y": features.Label("note"),
}
INPUTS = {"script": "sample"}
USE = Usage("dag", "run", "task", 2, "runs/dag/run/task@2", "succeeded", 1.5, is_result=True)


def train(dataset, run_folder, last_step=10):
    """Returns the step that it resumed from, the ids that it then saw, and the weights."""
    variables = {"DATASET": dataset, "OUTPUT": run_folder, "CHECKPOINTS": run_folder / "checkpoints"}
    environment = {f"AIRFLOW_TORCH_{name}": str(path) for name, path in variables.items()}
    with patch.dict(os.environ, environment), training.start(seed=0) as run:
        rows, model = run.loader(batch_size=4), run.wrap(torch.nn.Linear(1, 2))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        resumed, seen = run.resume(model=model, optimizer=optimizer, rows=rows), []
        for batch in rows:
            run.backward(torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]))
            run.step(optimizer)
            run.log(first_id=batch["id"][0])
            seen += batch["id"].tolist()
            if run.global_step == last_step:
                break
        run.checkpoint()
        run.save_model(model)
    return resumed, seen, model.module.state_dict()


def framework_store(folder):
    context = DistributedContext(False, supervised=False, creates_group=False)
    return FrameworkStore(Location.parse(folder / "fit-1"), context)


def write_framework_checkpoint(target):
    store = framework_store(target)
    store.path(7).mkdir(parents=True)
    (store.path(7) / "state.txt").write_text("the framework's own\n")
    store.commit(7, {"loss": 0.5})


def write_job(try_folder):
    """Of a job on Slurm that has succeeded, and whose first line is in its task's log."""
    handle = {"name": "torch-train-0", "conn_id": None, "folder": ".", "clusters": None}
    record = JobRecord(
        "slurm", handle, "", 0, 1, 1, 30, 7200, None, "train.py", False, False, None, job_id="7"
    )
    record.write(TrainingAttempt(try_folder.parent, 1))
    Watcher(1, None, [(0, 1)], time=0).write(try_folder)
    events = EventWriter(try_folder / "job", 0, [], pause=60)
    events.update(host="n1", job_id="7", restart=2, restarts=2, ranks=[])
    for line in ("first", "second"):
        events.send("output", rank=0, lines=[line])
    events.close({"exit_code": 0, "stopped": None, "failures": [], "result": {"steps": 12}})


def write_samples(target):
    # In memory, so that the manifests name no path of the machine that wrote them.
    plain = write_dataset("memory://samples", {"train": TABLE}, kind="parquet")
    packed = open_dataset(run_prepare("memory://samples", plain.uri, features=FEATURES))
    for dataset in (plain, packed):
        for entry in dataset.folder.files():
            entry.location.download(
                target / dataset.manifest.kind / entry.location.relative_to(dataset.folder)
            )
    USE.write(Location.parse(target / "marks" / f"{0:032}.json"))
    write_framework_checkpoint(target)
    write_job(Location.parse(target / "job/try-1"))
    store_snapshot(Location.parse(target / "snapshot"), b"the bundle", "the key")
    this = begin_attempt(Location.parse(target / "task"), INPUTS, 0)
    train(target / "arrow", Path(this.run_folder.uri), last_step=4)
    on_two_ranks(target / "arrow", SAVED_STEP, target / "strategies")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]).absolute())
