"""A small model that is saved as training would, and 101 new rows for it."""

import os
import uuid
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from airflow_torch import PredictOperator, features, open_dataset, training
from tests.support.datasets import write_dataset
from tests.support.prepare import run_prepare

FEATURES = {
    "x": features.Numeric(["km", "seats"]),
    "zones": features.Categorical(["zone", "month"]),
    "words": features.Tokens("note"),
    "stops": features.Column("stops"),
    "fare": features.Column("fare", dtype="float32"),
    "kind": features.Label("kind"),
}
PAST = pa.table(
    {
        "km": np.arange(60) / 4,
        "seats": np.arange(60) % 5,
        "zone": ["north", "south", None] * 20,
        "month": np.arange(60) % 6 + 1,
        "note": ["late again", "on time", "late", ""] * 15,
        "stops": np.arange(60) % 3,
        "fare": np.arange(60) * 1.5,
        "kind": ["cab", "van"] * 30,
    }
)
NEW = pa.table(
    {
        "id": range(101),
        "km": [None if row % 7 == 0 else row / 3 for row in range(101)],
        "seats": [None if row % 11 == 0 else row % 9 for row in range(101)],
        "zone": [["north", "moon", None, "south"][row % 4] for row in range(101)],
        "month": [None if row % 13 == 0 else row % 12 + 1 for row in range(101)],
        "note": [["late again today", None, "on", "what a day on time", ""][row % 5] for row in range(101)],
        "stops": np.arange(101) % 4,
    }
)


class FareNet(nn.Module):
    def __init__(self, fitted):
        super().__init__()
        self.zones = nn.ModuleList(nn.Embedding(size, 2) for size in fitted["zones"].cardinalities)
        self.words = nn.Embedding(fitted["words"].vocab_size, 2, padding_idx=0)
        self.layers = nn.Sequential(nn.Linear(9, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))

    def forward(self, x, zones, words, words_lengths, stops):
        text = self.words(words).sum(dim=1) / words_lengths.clamp(min=1)[:, None]
        places = [embed(zones[:, index]) for index, embed in enumerate(self.zones)]
        return self.layers(torch.cat([x, *places, text, stops[:, None]], dim=1)).squeeze(1)


def saved(model, dataset, folder, **code):
    variables = {"AIRFLOW_TORCH_DATASET": open_dataset(dataset).uri, "AIRFLOW_TORCH_OUTPUT": str(folder)}
    with patch.dict(os.environ, variables), training.start() as run:
        return run.save_model(model, **code)


def fare_model(folder):
    """The model's result, the model, and the loader's batch of NEW, which was prepared beside `train`."""
    targets = {"fare": np.zeros(101), "kind": ["cab"] * 101}
    new = pa.table({**dict(zip(NEW.column_names, NEW.columns, strict=True)), **targets})
    splits = {"train": PAST, "new": new.select(PAST.column_names)}
    dataset = run_prepare(folder, write_dataset(folder, splits, kind="parquet").uri, features=FEATURES)
    loader = training.Loader(dataset, "new", batch_size=101, shuffle=False)
    torch.manual_seed(0)
    model = FareNet(loader.features).eval()
    return {"model_uri": saved(model, dataset, folder)}, model, next(iter(loader))


def predict(workspace, **arguments):
    return PredictOperator(task_id=f"t{uuid.uuid4().hex}", workspace=workspace, **arguments).execute({})
