"""A step of about 10 ms on the CPU, in our loop and in a bare DDP loop: `python -m benchmarks.step`.

Both have their batch in memory. Ours also logs the loss, and asks for a checkpoint that is not due.
Each runs with and without DDP's search for unused parameters, which is our default and not torch's.
They take short turns, and the figure is the median ratio of neighbouring turns, with its quartiles.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice, permutations
from time import perf_counter

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from airflow_torch import training

STEP_SECONDS = 0.010
STEPS = 32  # in a turn: enough for all that our loop does only now and then, but for its metrics' thread


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def timed(step: Callable[[], None], count: int = STEPS) -> float:
    """The same on every rank."""
    dist.barrier()
    began = perf_counter()
    for _ in range(count):
        step()
    dist.all_reduce(seconds := torch.tensor((perf_counter() - began) / count), dist.ReduceOp.MAX)
    return seconds.item()


def rank(rounds: int) -> None:
    torch.set_num_threads(1)
    with training.start() as run:
        models = {
            "bare": DistributedDataParallel(mlp()),
            "ours": run.wrap(mlp()),
            "bare with the search": DistributedDataParallel(mlp(), find_unused_parameters=True),
            "ours without it": run.wrap(mlp(), find_unused_parameters=False),
        }
        optimizers = {name: torch.optim.SGD(model.parameters(), lr=1e-3) for name, model in models.items()}
        run.resume(model=models["ours"], optimizer=optimizers["ours"])

        def bare(name: str) -> None:
            nn.functional.cross_entropy(models[name](inputs), labels).backward()
            optimizers[name].step()
            optimizers[name].zero_grad()

        def ours(name: str) -> None:
            run.backward(loss := nn.functional.cross_entropy(models[name](inputs), labels))
            run.step(optimizers[name])
            run.log(loss=loss)
            run.checkpoint(every=10**9)

        loops = {name: partial(bare if name.startswith("bare") else ours, name) for name in models}
        size = 256
        for _ in range(5):
            inputs, labels = torch.randn(size, 256), torch.randint(10, (size,))
            size = max(1, round(size * STEP_SECONDS / timed(loops["bare"], 10)))
        turns = [
            {name: timed(loops[name]) for name in names}
            for names in islice(cycle(permutations(loops)), 1 + rounds)
        ][1:]
    for name in loops if run.rank == 0 else ():
        low, ratio, high = np.quantile([turn[name] / turn["bare"] for turn in turns], [0.25, 0.5, 0.75])
        milliseconds = 1000 * np.median([turn[name] for turn in turns])
        figures = f"{milliseconds:.2f} ms, {ratio:.3f} of bare ({low:.3f} to {high:.3f})"
        print(f"ranks {run.world_size}, {name}: {figures}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=96)
    given = parser.parse_args()
    if "RANK" in os.environ:
        rank(given.rounds)
        return
    for ranks in given.ranks:
        with tempfile.TemporaryDirectory() as folder:
            variables = {"AIRFLOW_TORCH_OUTPUT": folder, "AIRFLOW_TORCH_CHECKPOINTS": f"{folder}/checkpoints"}
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
            ]
            command += [f"--nproc-per-node={ranks}", "-m", "benchmarks.step", f"--rounds={given.rounds}"]
            subprocess.run(command, env={**os.environ, **variables, "CUDA_VISIBLE_DEVICES": ""}, check=True)


if __name__ == "__main__":
    main()
