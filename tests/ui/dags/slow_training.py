"""Takes slow steps until a file exists, so that a test can watch it run. Of several epochs, the second."""

import argparse
import time
from pathlib import Path

import torch

from airflow_torch import training

parser = argparse.ArgumentParser()
parser.add_argument("--speed-up", type=Path)
parser.add_argument("--epochs", type=int)
parser.add_argument("--slow", choices=["start", "rank"], help="rank 0's start, or each step of rank 1")
options, _ = parser.parse_known_args()

with training.start(epochs=options.epochs, strategy="averaging") as run:
    loader = run.loader("train", batch_size=1)
    loader.set_epoch(min(1, options.epochs - 1))
    for _ in loader:
        if options.slow == "start" and (run.rank, run.global_step) == (0, 1):
            time.sleep(5)
        if not options.speed_up.exists():
            time.sleep(0.1 if options.slow == "rank" and run.rank == 0 else 0.4)
        run.gather(torch.zeros(1))
        run.step()
        run.log(loss=1 / run.global_step)
