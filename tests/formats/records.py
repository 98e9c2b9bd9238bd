"""Writes the samples of a pin and of an MLflow record: python -m tests.formats.records FOLDER"""

import sys

from airflow_torch.metrics.mlflow.record import Ending, RunRecord
from airflow_torch.storage.location import Location
from airflow_torch.workspace.claims import Claimant
from airflow_torch.workspace.pins import Pin

RESULT = {"model_uri": "s3://bucket/model.safetensors", "metrics": {"loss": 0.5}}
ENDING = Ending("FINISHED", is_last=True, metrics={"loss": 0.5}, step=7, time=2.0)
RECORD = RunRecord("fares", "train", "task", {"lr": "0.1"}, {"dag": "fares"}, None, "key", 1.0, ENDING)


def pinned(folder, choice):
    me = Claimant("fares", "run", "train", -1, 1, is_supervised=True)
    pin = Pin(folder, ["model"], ["fares", "run"])
    return pin.read_or_choose(lambda: choice, me, lambda _: False, lambda: None, keeps_none=True)


if __name__ == "__main__":
    pinned(target := Location.parse(sys.argv[1]), RESULT)
    RECORD.write(target)
