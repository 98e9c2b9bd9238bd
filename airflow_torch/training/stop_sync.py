"""What one rank learns and all must act on at the same step: a request to stop, or a non-finite loss.

With an enabled GradScaler the loss is not watched, and only the weights are checked for NaN.
"""

import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from airflow_torch.errors import NonFiniteLossError
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.host_copy import HostCopy

# A round begins about this often, and at least every so many steps, in case steps slow down.
_SECONDS = 0.2
_MAX_STEPS = 16


class StopSync:
    def __init__(self, context: DistributedContext) -> None:
        self.must_stop = False
        self.now = time.time()  # the same on every rank, as of the last round that has ended
        self._context = context
        self._signalled = False
        self._former_handler: Any = None
        self._losses: list[tuple[int, torch.Tensor]] = []
        self._unread: deque[tuple[tuple[int, ...], HostCopy]] = deque()  # steps, and their losses
        self._bad_step: int | None = None
        self._round: Callable[[], list[float]] | None = None  # under way
        self._round_at = time.monotonic()
        self._interval = 1
        self._steps = 0  # since the last round began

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
        """Every few steps, start a round of agreement, and act on the one before, which has long ended."""
        self._steps += 1
        if self._steps >= self._interval:
            self._end_round()
            self._start_round(waits=False)
            if self._context.world_size == 1:
                self._end_round()

    def sync(self) -> None:
        """Wait for the device and for the other ranks. Every rank must call this at the same point."""
        self._end_round()
        self._start_round(waits=True)
        self._end_round()

    def _start_round(self, *, waits: bool) -> None:
        self._read_losses(waits=waits)
        began, self._round_at = self._round_at, time.monotonic()
        step_seconds, self._steps = (self._round_at - began) / self._steps if self._steps else 0.0, 0
        mine = [float(self._signalled), float(self._bad_step is not None), step_seconds, time.time()]
        self._round = self._context.start_all_reduce_max(mine)

    def _end_round(self) -> None:
        result, self._round = self._round, None
        if result is None:
            return
        signalled, has_bad_loss, step_seconds, self.now = result()
        self.must_stop = bool(signalled)
        if step_seconds:
            self._interval = max(1, min(int(_SECONDS / step_seconds), 2 * self._interval, _MAX_STEPS))
        if has_bad_loss:
            self._raise_for_first_bad_loss()

    def _read_losses(self, *, waits: bool) -> None:
        if self._losses:
            steps, losses = zip(*self._losses, strict=True)
            self._unread.append((steps, HostCopy(losses)))
            self._losses = []
        while self._unread and (waits or self._unread[0][1].has_arrived):
            steps, copy = self._unread.popleft()
            if self._bad_step is None:
                is_finite = list(map(math.isfinite, copy.numbers()))
                self._bad_step = None if all(is_finite) else steps[is_finite.index(False)]

    def _raise_for_first_bad_loss(self) -> NoReturn:
        self._read_losses(waits=True)  # the rank that it came from may not have read it yet
        found, self._bad_step = self._context.all_gather_object(self._bad_step), None
        step, rank = min((step, rank) for rank, step in enumerate(found) if step is not None)
        raise NonFiniteLossError(
            f"The loss of step {step} on rank {rank} is not finite: NaN or infinite. No checkpoint was "
            "saved from that step on. Lower the learning rate, clip the gradients, or check the inputs."
        )

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        if callable(self._former_handler):
            self._former_handler(number, frame)
