"""`run.wrap` of a model on the meta device, on one rank."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from airflow_torch import training
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference import meta_device
from airflow_torch.inference.meta_device import tensors_of
from airflow_torch.rank.status import rank_status
from airflow_torch.settings.environment import RunSettings


@pytest.fixture(autouse=True)
def as_if_large(tmp_path, monkeypatch):
    monkeypatch.setattr(meta_device, "WHOLE_BYTES", 1)
    monkeypatch.chdir(tmp_path)


def wrapped(build, **arguments):
    with training.start(seed=3) as run:
        with torch.device("meta"):
            model = build()
        return run.wrap(model, **arguments).module


def saved(model, folder, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(folder))
    with training.start() as run:
        return run.save_model(model, max_file_bytes=1)


class Block(nn.Linear):
    def init_weights(self, std):
        nn.init.normal_(self.weight, std=std)


class Titan(nn.Module):
    """The root calls its blocks, and makes its table anew."""

    def __init__(self):
        super().__init__()
        self.block = Block(4, 4)
        self.register_buffer("table", torch.empty(0), persistent=False)
        self.init_weights()

    def init_weights(self, buffer_device=None):
        with torch.device(buffer_device or self.table.device):
            self.table = torch.arange(5.0).cos()
        self.block.init_weights(0.01)


class Nano(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(9, 4), nn.Linear(4, 4))
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data = torch.randn_like(module.weight)
            module.bias.data.zero_()


@pytest.mark.parametrize(
    "build",
    [
        Titan,
        Nano,
        lambda: nn.TransformerEncoderLayer(8, 2, 16),
        lambda: nn.LSTM(3, 4, 2),
        lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.PReLU()).to(
            memory_format=torch.channels_last
        ),
    ],
)
def test_it_is_the_model_that_would_have_been_built_whole(build, caplog):
    model = wrapped(build)
    torch.manual_seed(3)
    expected = build()
    torch.testing.assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)
    assert not caplog.text
    if isinstance(model, nn.LSTM):
        assert model(torch.ones(2, 3))[0].equal(expected(torch.ones(2, 3))[0])


def test_parameters_stay_what_they_were():
    with training.start() as run:
        with torch.device("meta"):
            net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        net[1].weight = net[0].weight
        net[1].bias.requires_grad_(False).no_decay = True
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        model = run.wrap(net)
        before = net[0].weight.clone()
        run.backward(model(torch.arange(5)).sum())
        run.step(optimizer)
    assert net[1].weight is net[0].weight
    assert not net[0].weight.equal(before)
    assert (net[1].bias.requires_grad, net[1].bias.no_decay) == (False, True)


class Partly(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("x", torch.zeros(3, dtype=dtype))

    def reset_parameters(self):
        self.x[:2] = 1


@pytest.mark.parametrize(
    "add",
    [
        lambda model: model.register_parameter("x", nn.Parameter(torch.zeros(3))),
        lambda model: model.register_buffer("x", torch.arange(3), persistent=False),
        lambda model: model.register_buffer("x", torch.ones(3, dtype=torch.uint8)),
        lambda model: setattr(model, "x", [torch.ones(3)]),
        *(
            lambda model, d=d: model.add_module("inner", Partly(d))
            for d in (torch.bfloat16, torch.bool, torch.int32)
        ),
    ],
)
def test_what_nothing_fills_is_refused_by_name(add):
    def build():
        add(model := nn.Linear(2, 2))
        return model

    with pytest.raises(ConfigurationError, match=r"nothing fills '(inner\.)?x'\. Give .* reset_parameters"):
        wrapped(build)


def test_new_weights_must_be_named(tmp_path, monkeypatch):
    uri = saved(old := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)), tmp_path, monkeypatch)

    def build(outputs=4):
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, outputs), nn.LayerNorm(outputs))

    with pytest.raises(
        ConfigurationError, match=r"Nothing is stored for '2\.weight', '2\.bias'.*new_weights"
    ):
        wrapped(build, start_from=uri)
    with pytest.raises(ConfigurationError, match=r"'1\.bias' has the shape \(3,\).*new_weights"):
        wrapped(build, start_from=uri, new_weights="2")
    model = wrapped(build, start_from=uri, new_weights=["1", "2.*"])
    assert model[0].weight.equal(old[0].weight)
    assert model[2].weight.equal(torch.ones(4))
    assert wrapped(lambda: build(3), start_from=uri, new_weights=["1", "2"])[1].weight.equal(old[1].weight)


def test_the_operator_wins_for_the_first_model(tmp_path, monkeypatch):
    models = {name: nn.Linear(2, 2) for name in ("operator", "script")}
    uris = {name: saved(model, tmp_path / name, monkeypatch) for name, model in models.items()}
    settings = RunSettings(str(tmp_path), str(tmp_path), "", start_from=uris["operator"])
    monkeypatch.setenv("AIRFLOW_TORCH_SETTINGS", settings.to_json())
    monkeypatch.setattr(rank_status, "has_loaded_start_from", False)
    with training.start() as run:
        for expected in models.values():
            model = run.wrap(nn.Linear(2, 2, device="meta"), start_from=tmp_path / "script")
            assert model.module.weight.equal(expected.weight)
    assert rank_status.has_loaded_start_from


def test_a_constructors_own_initialization_is_missed_aloud(caplog):
    def build():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        nn.init.zeros_(model[1].weight)
        return model

    wrapped(build)
    assert "seems to initialize '1.weight' itself" in caplog.text


def test_a_pretrained_model_loads_inside_another(tmp_path, caplog):
    from transformers import BertConfig, BertForMaskedLM, BertModel

    config = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=2)
    (pretrained := BertForMaskedLM(config).eval()).save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    save_file(
        {name.replace("LayerNorm.weight", "LayerNorm.gamma"): one for name, one in stored.items()}, file
    )

    def build():
        return nn.ModuleDict({"text": BertModel(config, add_pooling_layer=False), "head": nn.Linear(4, 2)})

    model, ids = wrapped(build, start_from=tmp_path, new_weights="head").eval(), torch.arange(9)[None]
    assert model["text"](ids)[0].equal(pretrained.bert(ids)[0])
    assert "seems to initialize" not in caplog.text


def start_bias(layer):
    nn.init.constant_(layer.bias.data, -4.6)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(2, 2, bias=False), nn.Linear(2, 2)


class Filled(Head):
    def __init__(self):
        super().__init__()
        self.head.bias.data.fill_(-4.6)


class Indexed(Head):
    def __init__(self):
        super().__init__()
        self.head.bias.data[0] = -4.6


class Assigned(Head):
    def __init__(self):
        super().__init__()
        self.start()

    def start(self):
        self.head.bias.data = torch.full([2], -4.6)


class Helped(Head):
    def __init__(self):
        super().__init__()
        start_bias(self.head)


class Replaced(Head):
    def __init__(self):
        super().__init__()
        self.head.bias = nn.Parameter(torch.full([2], -4.6))


class Truncated(Head):
    def __init__(self):
        super().__init__()
        nn.init.trunc_normal_(self.head.bias)


@pytest.mark.parametrize("build", [Filled, Indexed, Assigned, Helped, Replaced, Truncated])
def test_initialization_that_leaves_no_trace_is_refused(build, tmp_path, monkeypatch):
    with pytest.raises(
        ConfigurationError, match=r"'0\.head\.bias' at .*test_meta_device\.py:\d+.*init_weights"
    ):
        wrapped(lambda: nn.Sequential(build()))
    (old := build()).body = nn.Identity()
    model = wrapped(build, start_from=saved(old, tmp_path, monkeypatch), new_weights="body")
    assert model.head.bias.equal(old.head.bias)


def test_initialization_through_data_is_kept_in_a_method(caplog):
    class Moved(Head):
        def __init__(self):
            super().__init__()
            self.data = None
            start_bias(self.head)

        def reset_parameters(self):
            start_bias(self.head)

    class Repeated(Filled):
        def init_weights(self):
            start_bias(self.head)

    for build, warns in ((Moved, False), (Repeated, True)):
        assert wrapped(build).head.bias.equal(torch.full([2], -4.6))
        assert ("seems to initialize 'head.bias'" in caplog.text) == warns
