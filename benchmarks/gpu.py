"""What our loop and our checkpoints cost on one GPU: `make bench-gpu`, or `python -m benchmarks.gpu`.

The bare loop has its one batch on the GPU already. Ours reads every batch from disk, logs the loss, and asks
for a checkpoint that is not due. Both use bf16 autocast and a fused AdamW, and they take turns.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow as pa
import torch

from airflow_torch import training
from benchmarks.gpu_checkpoint import finish, stalls
from benchmarks.gpu_models import Workload, workloads
from benchmarks.turns import interleaved
from tests.support.datasets import write_dataset

PARTS = ("mlp", "resnet", "gpt", "checkpoint")


def as_column(values: np.ndarray) -> pa.Array:
    column = pa.array(values.ravel())
    for size in values.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def steps_per_second(folder: Path, workload: Workload, rounds: int) -> list[float]:
    """The bare loop's and ours. One more turn of each comes first, and is not counted."""
    rows = workload.rows(workload.batch_size * workload.steps)
    shard = pa.table({name: as_column(values) for name, values in rows.items()})
    dataset = write_dataset(folder / "data", {"train": [shard] * (rounds + 1)}).uri
    with training.start() as run:
        loader = run.loader(dataset=dataset, batch_size=workload.batch_size)
        bare_model, model = workload.model().to(run.device), run.wrap(workload.model())
        bare_optimizer, optimizer = (
            torch.optim.AdamW(one.parameters(), lr=1e-4, fused=True) for one in (bare_model, model)
        )
        run.resume(model=model, optimizer=optimizer, rows=loader)
        on_gpu = {n: torch.from_numpy(v[: workload.batch_size]).to(run.device) for n, v in rows.items()}
        autocast, batches = partial(torch.autocast, run.device.type, torch.bfloat16), iter(loader)

        def bare() -> None:
            for _ in range(workload.steps):
                with autocast():
                    loss = bare_model(on_gpu)
                loss.backward()
                bare_optimizer.step()
                bare_optimizer.zero_grad()

        def ours() -> None:
            for batch in islice(batches, workload.steps):
                with autocast():
                    loss = model(batch)
                run.backward(loss)
                run.step(optimizer)
                run.log(loss=loss)
                run.checkpoint(every=timedelta(hours=1))

        def pace(loop: Callable[[], None]) -> float:
            began = perf_counter()
            loop()
            finish(run.device)
            return workload.steps / (perf_counter() - began)

        pace(bare), pace(ours)
        return interleaved(rounds, partial(pace, bare), partial(pace, ours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--small", action="store_true", help="tiny sizes, which need no GPU and mean nothing")
    parser.add_argument("--gigabytes", type=float, default=10, help="of the checkpoint")
    parser.add_argument("--folder", help="for the rows and the checkpoints; by default the temporary one")
    given = parser.parse_args()
    if not (given.small or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no GPU. Install a CUDA build, or pass --small.")
    lines = [
        f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}"
    ]
    for part in given.parts:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            os.environ.update(AIRFLOW_TORCH_OUTPUT=folder, AIRFLOW_TORCH_CHECKPOINTS=f"{folder}/checkpoints")
            if part == "checkpoint":
                size = 10**6 if given.small else int(given.gigabytes * 1e9)
                for name, (first, later) in stalls(Path(folder), size, 1 if given.small else 3).items():
                    lines.append(
                        f"{name}: {size / 1e9:g} GB stall {later:.3f} s, the first time {first:.3f} s"
                    )
            else:
                workload = workloads(small=given.small)[part]
                bare, ours = steps_per_second(Path(folder), workload, 1 if given.small else 7)
                lines.append(f"{part}: bare {bare:.2f} steps/s, ours {ours:.2f}, {ours / bare:.3f} of bare")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
