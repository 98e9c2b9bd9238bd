"""What one rank learns and all must act on at the same step: a request to stop, or a non-finite loss.

With an enabled GradScaler the loss is not watched, and only the weights are checked for NaN.
"""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

import torch

from airflow_torch.errors import NonFiniteLossError
from airflow_torch.training.distributed import DistributedContext

# Ranks sync about this often, and at least every so many steps, in case steps slow down.
_SECONDS = 0.2
_MAX_STEPS = 16
_NONE = float("-inf")


class StopSync:
    def __init__(self, context: DistributedContext) -> None:
        self.must_stop = False
        self.now = time.time()  # the same on every rank, as of the last sync
        self._context = context
        self._signalled = False
        self._former_handler: Any = None
        self._losses: list[tuple[int, torch.Tensor]] = []
        self._interval = self._countdown = 1
        self._synced_at = time.monotonic()

    def catch_sigterm(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._former_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
            # Or a multiprocessing.Pool could never end its workers.
            os.register_at_fork(after_in_child=self.release_sigterm)

    def release_sigterm(self) -> None:
        if self._former_handler is not None and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, self._former_handler)

    def watch_loss(self, step: int, loss: torch.Tensor) -> None:
        """It is read later: reading it now would make the CPU wait for the GPU at every step."""
        self._losses.append((step, loss.detach()))

    def after_step(self) -> None:
        self._countdown -= 1
        if not self._countdown:
            self.sync()

    def sync(self) -> None:
        """Every rank must call this at the same point."""
        bad_step = self._first_bad_step()
        mine = [
            float(self._signalled),
            _NONE if bad_step is None else -bad_step,
            (time.monotonic() - self._synced_at) / max(self._interval - self._countdown, 1),
            time.time(),
        ]
        signalled, earliest, step_seconds, self.now = self._context.all_reduce_max(mine)
        self.must_stop = bool(signalled)
        suited = int(_SECONDS / max(step_seconds, 1e-9))
        self._interval = self._countdown = max(1, min(suited, 2 * self._interval, _MAX_STEPS))
        self._synced_at = time.monotonic()
        if earliest != _NONE:
            rank = self._context.all_gather_object(bad_step).index(int(-earliest))
            raise NonFiniteLossError(
                f"The loss of step {-earliest:.0f} on rank {rank} is not finite: NaN or infinite. No "
                "checkpoint was saved from that step on. Lower the learning rate, clip the gradients, or "
                "check the inputs."
            )

    def _first_bad_step(self) -> int | None:
        losses, self._losses = self._losses, []
        if not losses:
            return None
        finite = torch.stack([loss.reshape(()) for _, loss in losses]).isfinite().tolist()
        return None if all(finite) else losses[finite.index(False)][0]

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        if callable(self._former_handler):
            self._former_handler(number, frame)
