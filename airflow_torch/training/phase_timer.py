"""Where this rank's time goes. What no other phase claims is compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, time
from typing import Literal, get_args

import torch

from airflow_torch.training.device_lag import DeviceLag

Phase = Literal["data", "compute", "exchange", "checkpoint"]
Span = tuple[Phase, float, float]  # its start and end, in seconds since 1970


class PhaseTimer:
    def __init__(self) -> None:
        self.bytes_sent = 0
        self.spans: list[Span] = []
        self._on_host: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._max_spans = 0
        self._gpu: torch.device | None = None
        self._lag: DeviceLag | None = None  # None where the host's clock is right
        self._phase: Phase = "compute"
        self._since: float | None = None
        self._to_epoch = time() - perf_counter()

    @property
    def seconds(self) -> dict[Phase, float]:
        """So far. Any thread may ask."""
        seconds = self._on_host.copy()
        if self._lag:
            left = sum(seconds.values())
            for phase in ("checkpoint", "data", "exchange"):
                seconds[phase] = min(max(seconds[phase] + self.device_lag(phase), 0), left)
                left -= seconds[phase]
            seconds["compute"] = left
        return seconds

    def device_lag(self, phase: Phase) -> float:
        """By how many seconds the GPU has been longer in this phase than the host. It may be negative."""
        return self._lag.seconds.get(phase, 0.0) if self._lag else 0.0

    def use_device(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._lag = DeviceLag(device) if self._gpu else None

    def keep_spans(self, most: int, device: torch.device) -> None:
        """A GPU is then waited for at each edge, or its work would show in whichever phase reads a result."""
        self._max_spans = most
        self.use_device(device)
        self._lag = None

    def begin(self) -> None:
        """Training has begun: setting it up is in no phase."""
        if self._since is None:
            self._since = perf_counter()

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        outer = self._phase
        self._switch_to(phase, self.mark(phase))
        try:
            yield
        finally:
            self._return_to(outer)

    def mark(self, phase: Phase) -> float:
        """The time now, at which this phase may turn out to have begun."""
        if self._lag and self._phase == "compute" and self._since is not None:
            self._lag.begin(phase)
        return self._now()

    def add_since(self, phase: Phase, began: float) -> None:
        """For a phase that is known only once it is over. Call `mark` where it begins."""
        if self._since is None:
            self._since = began
        outer = self._phase
        self._switch_to(phase, max(began, self._since))
        self._return_to(outer)

    def stop(self) -> None:
        if self._gpu:
            torch.accelerator.synchronize(self._gpu)
        if self._lag:
            self._lag.read()
        self._switch_to("compute", perf_counter())
        self._since = None

    def _now(self) -> float:
        if self._gpu and not self._lag:
            torch.accelerator.current_stream(self._gpu).synchronize()
        return perf_counter()

    def _return_to(self, outer: Phase) -> None:
        if self._lag and outer == "compute" and self._since is not None:
            self._lag.end(self._phase)
        self._switch_to(outer, self._now())

    def _switch_to(self, phase: Phase, moment: float) -> None:
        if self._since is not None and moment > self._since:
            self._on_host[self._phase] += moment - self._since
            if len(self.spans) < self._max_spans:
                self.spans.append((self._phase, self._since + self._to_epoch, moment + self._to_epoch))
            self._since = moment
        self._phase = phase
