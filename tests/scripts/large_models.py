"""Builds models on the meta device, and checks them on every rank. Arguments: a folder, then strategies.

The folder holds Hugging Face's models, and what they answer to `IDS`.
"""

import copy
import sys
from pathlib import Path

import peft
import torch
import transformers
from torch import nn

from airflow_torch import training
from airflow_torch.errors import ConfigurationError, NonFiniteLossError
from airflow_torch.inference import meta_device, tensor_rows
from airflow_torch.training.strategies import fsdp

IDS = torch.arange(24).view(2, 12)
PRETRAINED = ("llama", "gpt2")


class Scaled(nn.Module):
    """Its initialization reads a whole weight, and replaces a parameter and a buffer."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(7, 6))
        self.register_buffer("steps", torch.empty(6, dtype=torch.long), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.orthogonal_(self.weight)
        self.gain = nn.Parameter(self.weight.detach().norm(dim=1))
        self.steps = torch.arange(6)

    def forward(self, x):
        return (x + self.steps) @ self.weight.T * self.gain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(25, 6, padding_idx=24)
        self.layers = nn.Sequential(nn.Linear(6, 6), Scaled(), nn.LayerNorm(7), nn.Linear(7, 1))
        self.norm = nn.BatchNorm1d(12)
        if not self.words.weight.is_meta:
            self.init_weights()

    def init_weights(self):
        first = self.layers[0].weight.data  # a view that outlasts the use of other weights
        nn.init.trunc_normal_(self.layers[3].weight, std=0.02)
        first.mul_(self.words.weight.std())

    def forward(self, ids):
        return self.layers(self.norm(self.words(ids)))


def whole(model):
    tensors = meta_device.tensors_of(model).items()
    return {name: one.full_tensor() if hasattr(one, "full_tensor") else one for name, one in tensors}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def check_own_initialization(run, folder):
    """It is the model that rank 0 would have built whole, and it trains as that does."""
    torch.manual_seed(5)
    expected = Net()
    with torch.device("meta"):
        net = Net()
    torch.manual_seed(5 + run.rank)
    model = run.wrap(net)
    assert_equal(whole(net), whole(expected))

    twin = run.wrap(copy.deepcopy(expected))
    for one in (model, twin):
        optimizer = torch.optim.SGD(one.parameters(), lr=0.1)
        run.backward(one(IDS).square().mean())
        run.step(optimizer)
    assert_equal(whole(net), whole(twin.module))
    assert not whole(net)["layers.3.weight"].equal(expected.layers[3].weight)


def check_gradients_are_averaged(run, strategy):
    torch.manual_seed(5)
    expected = nn.Linear(6, 5)
    model = run.wrap(copy.deepcopy(expected))
    rows = torch.randn(run.world_size, 6)
    expected(rows).square().mean().backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    run.backward(model(rows[run.rank]).square().mean())
    run.step(torch.optim.SGD(model.parameters(), lr=0.1))
    torch.testing.assert_close(whole(model.module), whole(expected))
    if strategy == "hsdp":
        assert model.module.weight.device_mesh.mesh.tolist() == [[0, 1], [2, 3]]
        assert len(model.module.weight.to_local()) == (3, 2)[run.rank % 2]


def check_pretrained(run, folder, name, strategy):
    config = transformers.AutoConfig.from_pretrained(folder / name)
    with torch.device("meta"):
        net, fresh = (transformers.AutoModelForCausalLM.from_config(config, dtype="float32") for _ in "ab")
    model = run.wrap(net, start_from=folder / name).eval()
    assert net.get_output_embeddings().weight is net.get_input_embeddings().weight
    with torch.no_grad():
        torch.testing.assert_close(model(IDS).logits, torch.load(folder / f"{name}.pt"))
    run.save_model(model, max_file_bytes=8000)
    uri = run.save_model(model, max_file_bytes=8000)  # under the other names
    if run.rank == 0:
        config.save_pretrained(Path(uri).parent)
        opened = transformers.AutoModelForCausalLM.from_pretrained(Path(uri).parent, dtype="float32")
        assert uri.endswith("index.json")
        torch.testing.assert_close(opened(IDS).logits, torch.load(folder / f"{name}.pt"))

    run.wrap(fresh)
    for key, weight in whole(fresh).items():
        if key.endswith(("up_proj.weight", "c_fc.weight")):
            assert abs(weight.std() / config.initializer_range - 1) < 0.2
            assert len(weight.unique(dim=0)) == len(weight)
        elif key.endswith("inv_freq"):
            assert_equal(weight, whole(net)[key])


def check_parts_with_values(run, folder):
    """They keep rank 0's values, and a new head is initialized."""
    config = transformers.AutoConfig.from_pretrained(folder / "llama")
    with torch.device("meta"):
        net = transformers.AutoModelForSequenceClassification.from_config(config, dtype="float32")
    net.extra = nn.Linear(2, 3)
    nn.init.constant_(net.extra.weight, 1 + run.rank)
    run.wrap(net, start_from=folder / "llama", new_weights=["score", "ext*"])
    assert_equal(whole(net)["extra.weight"], torch.ones(3, 2))
    assert 0 < whole(net)["score.weight"].std() < 1


def check_lora(run, folder):
    """It begins as the pretrained model."""
    config = transformers.AutoConfig.from_pretrained(folder / "llama")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    with torch.device("meta"):
        net = peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_config(config, dtype="float32"), lora
        )
    model = run.wrap(net, start_from=folder / "llama", new_weights="*.lora_*").eval()
    with torch.no_grad():
        torch.testing.assert_close(model(IDS).logits, torch.load(folder / "llama.pt"))


def check_refusals(run):
    with torch.device("meta"):
        net = nn.Linear(3, 3)
        net.token = nn.Parameter(torch.zeros(3))
    assert "nothing fills 'token'" in error_of(ConfigurationError, run.wrap, net)


def check_own_shards(run):
    """A script's own, by columns, on the meta device. One rank's NaN stops the save on all."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    torch.manual_seed(5)
    expected = nn.Linear(12, 5, bias=False)
    with torch.device("meta"):
        net, again = (
            fully_shard(nn.Linear(12, 5, bias=False), shard_placement_fn=lambda _: Shard(1)) for _ in "ab"
        )
    torch.manual_seed(5)
    uri = run.save_model(run.wrap(net))
    run.gather(torch.zeros(1))
    training.load_model(again, uri)
    assert_equal(whole(again), whole(expected))
    if run.rank == 1:
        net.weight.detach().to_local().fill_(torch.nan)
    assert "'weight' hold NaN" in error_of(NonFiniteLossError, run.save_model, net)


def error_of(kind, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return str(error)
    return ""


if __name__ == "__main__":
    # So that these small models are cut as large ones are.
    meta_device.WHOLE_BYTES, tensor_rows.PIECE_BYTES, fsdp.BLOCK_PARAMETERS = 1, 512, 40
    folder, strategies = Path(sys.argv[1]), sys.argv[2:]
    for strategy in strategies:
        with training.start(strategy=strategy) as run:
            check_own_initialization(run, folder)
            check_refusals(run)
            if strategy in ("ddp", "fsdp", "hsdp"):
                check_gradients_are_averaged(run, strategy)
                check_own_shards(run)
                check_parts_with_values(run, folder)
                check_lora(run, folder)
                for name in PRETRAINED:
                    check_pretrained(run, folder, name, strategy)
            run.log(strategies=strategies.index(strategy) + 1)
