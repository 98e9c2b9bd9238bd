"""Where this rank's time goes. What no other phase claims is compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, time
from typing import Literal, get_args

import torch

Phase = Literal["data", "compute", "exchange", "checkpoint"]
Span = tuple[Phase, float, float]  # its start and end, in seconds since 1970


class PhaseTimer:
    def __init__(self) -> None:
        self.seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        self.bytes_sent = 0
        self.spans: list[Span] = []
        self._max_spans = 0
        self._gpu: torch.device | None = None
        self._phase: Phase = "compute"
        self._since: float | None = None
        self._to_epoch = time() - perf_counter()

    def keep_spans(self, most: int, device: torch.device) -> None:
        """A GPU is then waited for at each edge, or its work would show in whichever phase reads a result."""
        self._max_spans = most
        self._gpu = device if device.type == "cuda" else None

    def now(self) -> float:
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
        return perf_counter()

    def begin(self) -> None:
        """Training has begun: setting it up is in no phase."""
        if self._since is None:
            self._since = perf_counter()

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        outer = self._phase
        self._switch_to(phase, self.now())
        try:
            yield
        finally:
            self._switch_to(outer, self.now())

    def add_since(self, phase: Phase, began: float) -> None:
        """For a phase that is known only once it is over."""
        if self._since is None:
            self._since = began
        outer = self._phase
        self._switch_to(phase, max(began, self._since))
        self._switch_to(outer, perf_counter())

    def stop(self) -> None:
        self._switch_to("compute", self.now())
        self._since = None

    def _switch_to(self, phase: Phase, moment: float) -> None:
        if self._since is not None and moment > self._since:
            self.seconds[self._phase] += moment - self._since
            if len(self.spans) < self._max_spans:
                self.spans.append((self._phase, self._since + self._to_epoch, moment + self._to_epoch))
            self._since = moment
        self._phase = phase
