"""Writes loaders' positions in the dataset of tests/formats/v1/positions.

python -m tests.loading.positions tests/formats/vN/positions.jsonl
"""

import hashlib
import json
import sys
from itertools import islice
from pathlib import Path

from airflow_torch.loading import plan
from airflow_torch.loading.loader import Loader

DATASET = Path(__file__).parents[1] / "formats/v1/positions/dataset"
ROWS = 1025
# Each is (ranks, steps) for every stretch of the epoch so far, and the loader's arguments.
CASES = [
    ([(3, 7)], {"batch_size": 10}),
    ([(1, 1)], {"batch_size": 300, "seed": 7}),
    ([(2, 3)], {"batch_size": 20, "bucket_by": "tokens"}),
    ([(2, 3)], {"batch_size": 20, "drop_last": True}),
    ([(2, 13), (48, 1)], {"global_batch_size": 64}),
    ([(2, 14), (3, 1)], {"global_batch_size": 64, "shuffle": False}),
    ([(2, 3)], {"batch_size": 20, "weights": "id"}),
    ([(2, 3)], {"batch_size": 20, "balance": "id"}),
    ([(2, 3)], {"batch_size": 20, "mix": {"a": 0.87, "b": 0.13}}),
]


def world(dataset, ranks, state, arguments):
    dataset = dict.fromkeys(arguments.get("mix", ()), dataset) or dataset
    loaders = [Loader(dataset, rank=rank, world_size=ranks, prefetch=0, **arguments) for rank in range(ranks)]
    for loader in loaders if state else []:
        loader.load_state_dict(state)
    return loaders


def batches(loaders, steps=None):
    """Each rank's in turn."""
    return [batch["id"].tolist() for loader in loaders for batch in islice(loader, steps)]


def digest(rows):
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def position(dataset, stretches, arguments):
    state = None
    for ranks, steps in stretches:
        loaders = world(dataset, ranks, state, arguments)
        batches(loaders, steps)
        state = loaders[0].state_dict()
    rest = digest(batches(world(dataset, ranks, state, arguments)))
    return {"ranks": ranks, "arguments": arguments, "state": state, "rest": rest}


if __name__ == "__main__":
    plan.WINDOW_PART_ROWS = 16  # so that an epoch has several windows
    Path(sys.argv[1]).write_text("".join(json.dumps(position(DATASET, *case)) + "\n" for case in CASES))
