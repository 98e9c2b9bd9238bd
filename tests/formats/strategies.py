"""Under torchrun, trains with each strategy that has state of its own.

Arguments: a dataset, the last step, and folders. Each training saves to <folder>/<strategy>, or resumes.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch import training
from tests.formats.order import version_1_order

STRATEGIES = ["averaging", "sharing", "powersgd", "fsdp"]
SAVED_STEP = 3


def train(strategy, last_step):
    with training.start(seed=0, strategy=strategy) as run:
        layers = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))
        rows, model = run.loader(batch_size=2), run.wrap(layers, start_powerSGD_iter=2)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        run.resume(model=model, optimizer=optimizer, rows=rows)
        for batch in rows:
            run.backward(nn.functional.cross_entropy(model(batch["x"]), batch["y"]))
            run.step(optimizer)
            if run.global_step == SAVED_STEP:
                run.checkpoint()
            if run.global_step == last_step:
                break
        run.save_model(model)


def on_two_ranks(dataset, last_step, *folders):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *rendezvous, "-m", __name__, dataset, str(last_step), *folders]
    root = Path(__file__).parents[2]
    return subprocess.run(
        command, cwd=root, check=True, stdout=subprocess.PIPE, text=True, timeout=600
    ).stdout


if __name__ == "__main__":
    dist.init_process_group("gloo")
    os.environ["AIRFLOW_TORCH_DATASET"] = sys.argv[1]
    for folder in sys.argv[3:]:
        for name in STRATEGIES:
            os.environ["AIRFLOW_TORCH_OUTPUT"] = f"{folder}/{name}"
            os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = f"{folder}/{name}/checkpoints"
            with version_1_order(folder):
                train(name, int(sys.argv[2]))
    dist.destroy_process_group()
