"""Takes slow steps until the file that its argument names exists, so that a test can watch it run."""

import sys
import time
from pathlib import Path

from airflow_torch import training

with training.start(epochs=1) as run:
    for _ in run.loader("train", batch_size=1):
        if not Path(sys.argv[1]).exists():
            time.sleep(0.5)
        run.step()
        run.log(loss=1 / run.global_step)
