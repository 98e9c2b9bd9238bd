"""Loaders that `run.loader` has not made: one of the user's own class, and a `Loader` built by hand."""

import os
import signal

import pytest
import torch

from airflow_torch import training
from tests.support.training import regression_dataset


class Batches(training.ResumableLoader):
    """Shuffles a tensor's rows in each epoch, on one rank."""

    def __init__(self, rows, size):
        self.rows, self.size, self.epoch, self.step = rows, size, 0, 0

    def __iter__(self):
        run = training.active_listener()
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(self.epoch))
        batches = self.rows[order].split(self.size)
        for batch in batches[self.step :]:
            run.before_batch(self, at_end=False)
            self.step += 1
            info = training.BatchInfo(len(batch), len(batch), 1, self.epoch, self.step, len(batches))
            run.after_batch(self, info)
            yield {"x": batch}
        run.before_batch(self, at_end=True)
        self.epoch, self.step = self.epoch + 1, 0

    def is_in_epoch(self, epoch):
        return epoch == self.epoch

    def state_dict(self):
        return {"epoch": self.epoch, "step": self.step}

    def load_state_dict(self, state):
        self.epoch, self.step = state["epoch"], state["step"]


@pytest.fixture(autouse=True)
def _environment(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def train(stop_at=None):
    """Three epochs of four steps. It never calls `checkpoint`, so only the loader can bring a save about."""
    with training.start() as run:
        data = Batches(torch.randn(14, 3), 4)
        model = run.wrap(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1)))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        resumed_from = run.resume(model=model, optimizer=optimizer, data=data)
        for _ in range(data.epoch, 3):
            torch.rand(())  # after a resume in mid-epoch this runs again, and must not shift the masks
            for batch in data:
                run.backward(model(batch["x"]).square().mean())
                run.step(optimizer)
                if run.global_step == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)
        return resumed_from, run.global_step, model.module.state_dict()


@pytest.mark.parametrize("stop_at", [2, 4, 5])
def test_a_users_loader_is_saved_on_a_stop_and_resumes_exactly(tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr("airflow_torch.training.stop_sync._MAX_STEPS", 1)
    _, _, unbroken = train()
    monkeypatch.setenv("AIRFLOW_TORCH_CHECKPOINTS", str(tmp_path / "checkpoints"))
    with pytest.raises(SystemExit):
        train(stop_at)

    resumed_from, steps, weights = train()

    assert resumed_from in (stop_at, stop_at + 1)
    assert steps == 12
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=0)


def test_evaluate_takes_a_users_loader():
    with training.start() as run:
        assert run.evaluate(Batches(torch.arange(5.0), 2), lambda batch: batch["x"]) == 2


def test_the_loss_is_weighted_by_a_loader_that_the_run_was_never_shown(tmp_path):
    loader = training.Loader(regression_dataset(tmp_path, 40), global_batch_size=5, rank=0, world_size=2)
    weight = torch.ones((), requires_grad=True)
    with training.start() as run:
        rows = len(next(iter(loader))["id"])
        run.backward(weight * 1)

    assert weight.grad.item() == pytest.approx(rows * 2 / 5)
    assert training.active_listener() is None
