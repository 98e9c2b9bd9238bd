"""Loops as people write them, as plain scripts on one rank."""

import copy

import pytest
import torch
from torch import nn

from airflow_torch import training
from airflow_torch.errors import ConfigurationError
from airflow_torch.training.strategies import fsdp

STRATEGIES = ["ddp", "averaging", "sharing", "powersgd", "fsdp"]


@pytest.fixture(autouse=True)
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path))


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "device_mesh") else p for p in model.parameters())
    return torch.cat([parameter.detach().flatten() for parameter in whole])


@pytest.mark.parametrize("strategy", ["averaging", "sharing", "powersgd"])
def test_a_scalar_parameter_and_a_layer_unfrozen_late(strategy):
    model = nn.Linear(2, 1)
    model.scale = nn.Parameter(torch.tensor(1.0))
    model.register_forward_hook(lambda module, _, output: output * module.scale)
    model.bias.requires_grad = strategy == "powersgd"
    with training.start(strategy=strategy) as run:
        wrapped, bias = run.wrap(model, start_powerSGD_iter=2), model.bias.item()
        optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.01)
        for step in range(6):
            model.bias.requires_grad |= step == 2
            run.backward((wrapped(torch.ones(2)) - 5).square().sum())
            run.step(optimizer)
    assert model.bias.item() != bias
    assert model.scale.item() != 1


def test_a_residual_outlasts_a_freeze():
    with training.start(strategy="sharing") as run:
        model = run.wrap(nn.Linear(1, 1))
        bias, optimizer = model.module.bias, torch.optim.SGD(model.parameters(), lr=4e-4)
        first = bias.item()
        for step in range(6):
            bias.requires_grad = step % 2 == 0
            run.backward(model(torch.ones(1)).sum())
            run.step(optimizer)
    assert bias.item() == pytest.approx(first - 1e-3, abs=1e-6)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_generator_and_a_discriminator_with_a_scaler(strategy, monkeypatch):
    monkeypatch.setattr(fsdp, "BLOCK_PARAMETERS", 10)
    with training.start(strategy=strategy) as run:
        layers = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Linear(4, 4)
        generator, discriminator = run.wrap(nn.Sequential(*layers)), run.wrap(nn.Linear(4, 1))
        optimizers = [torch.optim.Adam(model.parameters(), lr=0.01) for model in (discriminator, generator)]
        first, scaler = (
            [weights(generator), weights(discriminator)],
            torch.amp.GradScaler("cpu", enabled=strategy != "fsdp"),
        )
        for _ in range(6):
            discriminator.zero_grad()  # the generator's loss flowed through it
            with discriminator.no_sync():
                run.backward(-discriminator(torch.ones(4)).mean(), scaler=scaler)
            made = generator(torch.randn(8, 3, 4))
            for optimizer, loss in zip(
                optimizers, (lambda m: discriminator(m.detach()), lambda m: -discriminator(m)), strict=True
            ):
                run.backward(loss(made).mean(), scaler=scaler)
                run.step(optimizer, scaler=scaler)
        assert not any(map(torch.equal, first, [weights(generator), weights(discriminator)]))


@pytest.mark.parametrize("strategy", ["averaging", "sharing"])
def test_a_step_that_bypasses_the_exchange_is_refused(strategy):
    with training.start(strategy=strategy) as run:
        optimizer = torch.optim.SGD(run.wrap(nn.Linear(1, 1)).parameters())
        with pytest.raises(ConfigurationError, match=r"Call run\.step"):
            optimizer.step()
    optimizer.step()


@pytest.mark.parametrize(
    ("strategy", "dtype", "options", "message"),
    [
        ("sharing", torch.bfloat16, {}, "Keep the weights in float32"),
        ("averaging", torch.complex64, {}, "real floating-point"),
        ("ddp", torch.float32, {"bucket_cap": 1}, "Did you mean 'bucket_cap_mb'"),
    ],
)
def test_what_cannot_work_is_refused(strategy, dtype, options, message):
    with training.start(strategy=strategy) as run, pytest.raises(ConfigurationError, match=message):
        run.step(torch.optim.SGD(run.wrap(nn.Linear(1, 1, dtype=dtype), **options).parameters()))


def test_fsdp_names_a_sparse_table():
    with (
        training.start(strategy="fsdp") as run,
        pytest.raises(ConfigurationError, match="'0' with sparse=False"),
    ):
        run.wrap(nn.Sequential(nn.Embedding(4, 2, sparse=True)))


def test_one_rank_takes_the_calls_that_a_script_makes_of_ddp():
    with training.start() as run:
        model = run.wrap(nn.Linear(1, 1), bucket_cap_mb=1)
        model.register_comm_hook(None, pytest.fail)
        with model.join(), model.no_sync():
            run.backward(torch.compile(model, backend="eager")(torch.ones(1, device=model.device)).sum())

    assert isinstance(model, nn.parallel.DistributedDataParallel)  # as scripts ask, to unwrap it
    assert copy.deepcopy(model).eval()(torch.zeros(1)) == model.module.bias
    assert model.module.bias.grad == 1
