"""Logs a spike and a stretch of NaN under a hostile name, and fails on each try, a little later each time."""

import math
import os
import sys

import torch

from airflow_torch import training

with training.start() as run:
    resumed = run.resume(model=run.wrap(torch.nn.Linear(1, 1)))
    while run.global_step < (200 if resumed else 130):
        run.step()
        step = run.global_step
        run.log(**{sys.argv[1]: math.nan if 60 <= step <= 80 else 9.0 if step == 30 else 1 / step})
        run.checkpoint(every=50)
    raise RuntimeError(f"<b>crashed</b> at step {run.global_step} with {os.environ['API_TOKEN']}")
