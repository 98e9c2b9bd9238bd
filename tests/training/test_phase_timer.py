"""The phases' seconds on a pretend GPU, with a pretend clock. tests/gpu has them on a real one."""

from types import SimpleNamespace

import pytest
import torch

from airflow_torch.training import device_lag, phase_timer
from airflow_torch.training.phase_timer import PhaseTimer

QUEUE_SECONDS = 0.1  # the host gets no further ahead


class Machine:
    def __init__(self):
        self.now = self.idle_at = 0.0
        self.events = 0

    def launch(self, seconds):
        self.idle_at = max(self.idle_at, self.now) + seconds
        self.now = max(self.now + 1e-5, self.idle_at - QUEUE_SECONDS)

    def synchronize(self, _):
        self.now = max(self.now, self.idle_at)

    def event(self, *_, **__):
        self.events += 1
        at = max(self.now, self.idle_at)
        return SimpleNamespace(
            at=at,
            record=lambda _: None,
            query=lambda: self.now >= at,
            elapsed_time=lambda end: 1000 * (end.at - at),
        )


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    for module in (device_lag, phase_timer):
        monkeypatch.setattr(module, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(torch, "Event", machine.event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: None)
    monkeypatch.setattr(torch.accelerator, "synchronize", machine.synchronize)
    return machine


def seconds_of(machine, waits):
    """A step takes the GPU 4 ms to compute and 1 ms to exchange."""
    timer = PhaseTimer()
    timer.use_device(torch.device("cuda", 0))
    timer.begin()
    for wait in waits:
        began = timer.mark("data")
        machine.now += wait
        timer.add_since("data", began)
        machine.launch(0.004)
        with timer.phase("exchange"):
            machine.launch(0.001)
    timer.stop()
    return timer.seconds


@pytest.mark.parametrize(
    ("waits", "idle"),
    [
        pytest.param([0.002] * 2000, 0, id="the GPU has work meanwhile"),
        pytest.param([0.008] * 2000, 6, id="the GPU runs dry in each step"),
        pytest.param([0] * 1003 + [30] + [0] * 996, 30, id="one long wait"),
    ],
)
def test_data_is_the_time_for_which_the_gpu_stood_idle(machine, waits, idle):
    seconds = seconds_of(machine, waits)

    assert seconds == pytest.approx({"data": idle, "compute": 8, "exchange": 2, "checkpoint": 0}, abs=0.3)
    assert sum(seconds.values()) == pytest.approx(machine.now)
    assert machine.events < len(waits)  # where every edge would take four a step
