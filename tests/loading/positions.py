"""Writes a dataset, and loaders' positions in it, with the airflow_torch that is on the path.

python tests/loading/positions.py tests/formats/v1/positions
"""

import hashlib
import json
import sys
import tempfile
from itertools import chain, islice
from pathlib import Path
from shutil import copytree

import pyarrow as pa

from airflow_torch.loading import plan
from airflow_torch.loading.loader import Loader
from tests.support.datasets import write_dataset

ROWS = 1025
# Each is (ranks, steps) for every stretch of the epoch so far, and the loader's arguments.
CASES = [
    *(([(1, step)], {"batch_size": 32, "shuffle": False}) for step in (5, 31, 32)),
    *(([(16, step)], {"batch_size": 32, "shuffle": s}) for step in (0, 1, 2) for s in (False, True)),
    *(([(16, step)], {"batch_size": 4, "bucket_by": "tokens"}) for step in (3, 14, 15, 16)),
    ([(2, 15), (3, 1)], {"global_batch_size": 64, "shuffle": False}),
    ([(3, 7)], {"batch_size": 10}),
    ([(2, 3)], {"batch_size": 20, "bucket_by": "tokens"}),
    ([(2, 3)], {"batch_size": 20, "shuffle": False}),
]


def world(dataset, ranks, state, arguments):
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
    state, seen = None, []
    for ranks, steps in stretches:
        loaders = world(dataset, ranks, state, arguments)
        seen += chain(*batches(loaders, steps))
        state = loaders[0].state_dict()
    rest = batches(world(dataset, ranks, state, arguments))
    return {
        "ranks": ranks,
        "arguments": arguments,
        "state": state,
        "seen": hex(sum(1 << row for row in seen)),
        "smallest": min(map(len, rest)),
        "rest": digest(rest),
    }


if __name__ == "__main__":
    plan.LANE_WINDOW_ROWS = 16  # so that an epoch has several windows
    target, ids = Path(sys.argv[1]), pa.array(range(ROWS), pa.int16())
    tokens = pa.array([[1] * (row % 5) for row in range(ROWS)], pa.list_(pa.int8()))
    with tempfile.TemporaryDirectory() as folder:
        table = pa.table({"id": ids, "tokens": tokens})
        copytree(write_dataset(folder, {"train": table}, block_bytes=1000).uri, target / "dataset")
    lines = (json.dumps(position(target / "dataset", *case)) + "\n" for case in CASES)
    (target / "positions.jsonl").write_text("".join(lines))
