"""For the frameworks' scripts. Imports are slow, so one launch plays many trainings.

The first try plays each scene unbroken and without the callback, then with it and a mishap. Only the last
mishap ends the try. The second try plays each scene with the callback again.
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


class Take:
    """One training. It notes the rows of each step, and has its mishap once `at` steps are done."""

    def __init__(self, scene, role, mishap=None, at=None):
        self.has_callback = role != "unbroken"
        self._stem = Path(os.environ["CONTROL"], f"{scene}-{role}-{RANK}")
        self._mishap, self._at = mishap, at
        torch.manual_seed(0)

    def saw(self, steps_done, epoch, ids):
        if steps_done == self._at:
            self._misbehave()
        with self._stem.with_suffix(".rows").open("a") as rows:
            print(json.dumps([steps_done, epoch, ids.tolist()]), file=rows)

    def ended(self, model, **facts):
        torch.save({"weights": model.state_dict(), "gauges": rank_status.gauges(), **facts}, self._stem)

    def _misbehave(self):
        if self._mishap == "crash":
            raise CrashError
        if RANK == 1:
            os.kill(os.getpid(), getattr(signal, self._mishap))


def play(scenes):
    """Each scene is (a function of a take, its mishap, the step of that)."""
    for name, (train, mishap, at) in scenes.items():
        if not IS_FIRST_TRY:
            try:
                train(Take(name, "resumed"))
            except DamagedDataError as error:
                print(f"{name} failed: {error}")
            continue
        train(Take(name, "unbroken"))
        try:
            train(Take(name, "broken", mishap, at))
        except CrashError:
            pass
        except SystemExit as stop:
            print(f"{name} exited with {stop.code}")
