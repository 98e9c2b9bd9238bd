"""Loops with several loaders, models or phases, on one rank in this process."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from airflow_torch import training
from airflow_torch.settings.environment import RunSettings
from tests.support.training import regression_dataset


@pytest.fixture(autouse=True)
def _environment(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path))
    monkeypatch.setenv("AIRFLOW_TORCH_DATASET", regression_dataset(tmp_path, 40))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def zipped(sizes, every, crash_at=None):
    """Gives what 12 steps over two loaders saw. With no `every`, it saves after each epoch."""
    with training.start() as run:
        first, second = (run.loader(batch_size=size, seed=seed) for seed, size in enumerate(sizes))
        seen = {"all": []}
        run.resume(first=first, second=second, seen=seen)
        while run.global_step < 12:
            at_the_top = torch.rand(()).item()
            for one, other in zip(first, second, strict=False):
                if run.global_step == crash_at:
                    raise InterruptedError
                run.step()
                seen["all"] += [(one["id"].tolist(), other["id"].tolist(), torch.rand(()).item())]
                if every:
                    run.checkpoint(every=every)
            if not every:
                seen["all"] += [at_the_top]
                run.checkpoint()
        return seen["all"]


@pytest.mark.parametrize("sizes", [(10, 10), (10, 5), (5, 10)])
@pytest.mark.parametrize("every", [None, 4, 3])
def test_zipped_loaders_resume_together(tmp_path, monkeypatch, sizes, every):
    unbroken = zipped(sizes, every)
    monkeypatch.setenv("AIRFLOW_TORCH_CHECKPOINTS", str(tmp_path / "checkpoints"))
    for step in (5, 9):
        with pytest.raises(InterruptedError):
            zipped(sizes, every, crash_at=step)

    assert zipped(sizes, every) == unbroken


def test_evaluate_switches_a_copy_that_is_only_checkpointed():
    with training.start() as run:
        model = run.wrap(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()).double())
        average, rows = copy.deepcopy(model.module), run.loader(batch_size=10)
        run.resume(model=model, average=average)

        scores = [run.evaluate(rows, lambda batch: average(batch["x"]).square().mean()) for _ in range(2)]

    assert scores[0] == scores[1]
    assert (average[0].num_batches_tracked, average.training) == (0, True)


def test_a_later_phase_keeps_what_the_model_has_learnt_since_start_from(tmp_path, monkeypatch):
    save_file({"weight": torch.ones(1, 1)}, first := tmp_path / "first.safetensors")
    settings = RunSettings(str(tmp_path), str(tmp_path), "", start_from=str(first))
    monkeypatch.setenv("AIRFLOW_TORCH_SETTINGS", settings.to_json())
    phased, fold, began_with = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), []

    for model in (phased, phased, fold):
        with training.start() as run:
            began_with.append(run.wrap(model).module.weight.item())
            nn.init.constant_(model.weight, 7)

    assert began_with == [1, 7, 1]
