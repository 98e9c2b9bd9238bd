import pytest
import torch

from airflow_torch import training
from airflow_torch.errors import ConfigurationError
from tests.support.training import SCRIPTS, Task


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_ranks_with_accumulation_step_as_one_process_does_on_all_tokens(tmp_path):
    task = Task(tmp_path, (SCRIPTS / "token_weights.py").read_text(), nproc_per_node=2, hang_timeout=60)
    task.run()
    assert "ddp is exact" in task.log
    assert "fsdp is exact" in task.log


@pytest.mark.parametrize("strategy", ["ddp", "averaging"])
def test_an_optimizer_that_steps_in_a_later_call_gets_the_mean_too(strategy):
    with training.start(strategy=strategy) as run:
        model = run.wrap(layer := torch.nn.Linear(1, 1))
        torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
        first, second = (torch.optim.SGD([one], lr=1) for one in model.parameters())
        run.backward(model(torch.tensor([1.0])).sum(), tokens=3)
        run.backward(model(torch.tensor([5.0])).sum(), tokens=1)
        run.step(first)
        run.step(second)
    assert (layer.weight.item(), layer.bias.item()) == (-2, -1)


def test_what_would_leave_the_gradients_at_a_wrong_size_is_refused():
    with training.start() as run:
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1)
        for tokens, message in [(torch.ones(2), "Pass its sum"), (-1, "at least 0"), (0.5, "whole number")]:
            with pytest.raises(ConfigurationError, match=message):
                run.backward(weight.sum(), tokens=tokens)
        run.backward(weight.sum(), tokens=7)
        with pytest.raises(ConfigurationError, match=r"every run\.backward of a step"):
            run.backward(weight.sum())
        with pytest.raises(ConfigurationError, match=r"in place of optimizer\.step"):
            optimizer.step()
        run.step(optimizer)
    assert weight.item() == pytest.approx(0)
