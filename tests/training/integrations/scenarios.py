"""For the frameworks' scripts. Imports are slow, so one launch runs many trainings.

The first try runs each scenario unbroken and without the callback, then with it and a fault. Only the last
fault ends the try. The second try runs each scenario with the callback again.
"""

import json
import os
import signal
from pathlib import Path

import torch

from airflow_torch.errors import DamagedDataError
from airflow_torch.rank.status import rank_status

RANK = int(os.environ["RANK"])
DATASET = os.environ["AIRFLOW_TORCH_DATASET"]
IS_FIRST_TRY = json.loads(os.environ["AIRFLOW_TORCH_SETTINGS"])["attempt"] == 1


class CrashError(Exception):
    pass


class Training:
    """One training. It notes the rows of each step, and has its fault once `at` steps are done."""

    def __init__(self, scenario, role, fault=None, at=None):
        self.has_callback = role != "unbroken"
        self._stem = Path(os.environ["CONTROL"], f"{scenario}-{role}-{RANK}")
        self._fault, self._at = fault, at
        torch.manual_seed(0)

    def saw(self, steps_done, epoch, ids):
        if steps_done == self._at:
            self._inject_fault()
        with self._stem.with_suffix(".rows").open("a") as rows:
            print(json.dumps([steps_done, epoch, ids.tolist()]), file=rows)

    def ended(self, model, **facts):
        torch.save(
            {"weights": model.state_dict(), "live_stats": rank_status.read_stats(), **facts}, self._stem
        )

    def _inject_fault(self):
        if self._fault == "crash":
            raise CrashError
        if RANK == 1:
            os.kill(os.getpid(), getattr(signal, self._fault))


def run_scenarios(scenarios):
    """Each scenario is (a function of a training, its fault, the step of that)."""
    for name, (train, fault, at) in scenarios.items():
        if not IS_FIRST_TRY:
            try:
                train(Training(name, "resumed"))
            except DamagedDataError as error:
                print(f"{name} failed: {error}")
            continue
        train(Training(name, "unbroken"))
        try:
            train(Training(name, "broken", fault, at))
        except CrashError:
            pass
        except SystemExit as stop:
            print(f"{name} exited with {stop.code}")
