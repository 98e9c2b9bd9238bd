"""Corrects the host's clock on a GPU, where it sees only how long work takes to launch.

Now and then a phase is also timed by two events, which are read once the device has passed them. What they
add to the host's time stands for all the phase's turns since the sample before. A rare, long wait still
counts in full, since the host's clock sees every turn.
"""

from collections import Counter, defaultdict, deque
from time import perf_counter
from typing import NamedTuple

import torch

_SAMPLE_SECONDS = 0.05


class _Edge(NamedTuple):
    moment: float
    event: torch.Event


class DeviceLag:
    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)  # to add to each phase
        self._device = device
        self._turns: Counter[str] = Counter()
        self._due: dict[str, float] = defaultdict(float)
        self._begun: dict[str, _Edge] = {}
        self._unread: deque[tuple[str, int, _Edge, _Edge]] = deque()

    def begin(self, phase: str) -> None:
        """Of several calls before one `end`, the last counts."""
        if perf_counter() >= self._due[phase]:
            self._begun[phase] = self._edge()

    def end(self, phase: str) -> None:
        self._turns[phase] += 1
        if start := self._begun.pop(phase, None):
            end = self._edge()
            self._unread.append((phase, self._turns.pop(phase), start, end))
            self._due[phase] = end.moment + _SAMPLE_SECONDS
            self.read()

    def read(self) -> None:
        """The samples that the device has passed."""
        while self._unread and all(edge.event.query() for edge in self._unread[0][2:]):
            phase, turns, start, end = self._unread.popleft()
            on_device = start.event.elapsed_time(end.event) / 1000
            self.seconds[phase] += turns * (on_device - (end.moment - start.moment))

    def _edge(self) -> _Edge:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return _Edge(perf_counter(), event)
