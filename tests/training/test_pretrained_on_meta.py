"""Models of transformers and PEFT, whose names are not those in their files."""

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, conversion_mapping

from airflow_torch import training
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference import meta_device

SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 16, "num_key_value_heads": 2, "pad_token_id": 0}
IDS = torch.arange(1, 9)[None]


@pytest.fixture(autouse=True)
def as_if_large(tmp_path, monkeypatch):
    monkeypatch.setattr(meta_device, "WHOLE_BYTES", 1)
    monkeypatch.chdir(tmp_path)


def pretrained(config, kind=AutoModelForCausalLM):
    (model := kind.from_config(config).eval()).save_pretrained("base")
    return model


def wrapped(build, start_from="base", **arguments):
    with training.start() as run:
        with torch.device("meta"):
            model = build()
        return run.wrap(model, start_from=start_from, **arguments).module.eval()


def with_lora(config, kind=AutoModelForCausalLM, **options):
    lora = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **options})
    return lambda: peft.get_peft_model(kind.from_config(config), lora)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init_lora_weights": "gaussian", "target_modules": "all-linear"},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_lora_begins_as_the_base_model(options, is_tied, caplog):
    base = pretrained(config := transformers.LlamaConfig(**TEXT, tie_word_embeddings=is_tied))
    model = wrapped(with_lora(config, **options), new_weights="*.lora_*")
    logits = model(IDS).logits
    assert logits.equal(base(IDS).logits)
    logits.square().sum().backward()
    assert all(one.grad.any() for name, one in model.named_parameters() if "lora_B" in name)
    assert "seems to initialize" not in caplog.text


def test_a_new_head_under_lora_is_a_copy_of_its_original():
    pretrained(config := transformers.LlamaConfig(**TEXT))
    build = with_lora(config, AutoModelForSequenceClassification, task_type="SEQ_CLS")
    model = wrapped(build, new_weights=["*.lora_*", "*.score"])
    logits = model(IDS).logits
    with model.disable_adapter():
        assert logits.equal(model(IDS).logits)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "orthogonal"}])
def test_other_adapters_are_loaded_but_not_initialized(options):
    pretrained(config := transformers.LlamaConfig(**TEXT))
    build = with_lora(config, modules_to_save=["lm_head"], **options)
    with pytest.raises(ConfigurationError, match="adapter 'default' cannot be initialized"):
        wrapped(build, new_weights="*.lora_*")
    nn.init.normal_((trained := build().eval()).lm_head.weight)
    with training.start() as run:
        uri = run.save_model(trained)
    assert wrapped(build, uri)(IDS).logits.equal(trained(IDS).logits)


def test_renamed_weights_load():
    base = pretrained(config := transformers.GPTNeoXConfig(**TEXT))
    assert wrapped(lambda: AutoModelForCausalLM.from_config(config))(IDS).logits.equal(base(IDS).logits)

    kind, pixels = transformers.AutoModelForImageClassification, torch.randn(1, 3, 4, 4)
    base = pretrained(config := transformers.ViTConfig(**SIZES, image_size=4, patch_size=2), kind)
    for build in (lambda: kind.from_config(config), with_lora(config, kind)):
        assert wrapped(build, new_weights="*.lora_*")(pixels).logits.equal(base(pixels).logits)
    inside = wrapped(lambda: nn.Sequential(transformers.ViTModel(config, add_pooling_layer=False)))
    assert inside(pixels)[0].equal(base.vit(pixels)[0])


def test_converted_weights_are_refused_with_both_names():
    pretrained(config := transformers.MixtralConfig(**TEXT, num_local_experts=2))
    with pytest.raises(ConfigurationError, match=r"gate_up_proj.*experts\.0\.w1.*from_pretrained") as caught:
        wrapped(lambda: AutoModelForCausalLM.from_config(config))
    assert "If they are new" not in str(caught.value)


def test_a_weight_that_is_converted_under_its_own_name_is_not_loaded_as_it_is(monkeypatch):
    pretrained(config := transformers.LlamaConfig(**TEXT))
    rule = transformers.WeightConverter("q_proj.weight", "q_proj.weight", [transformers.PermuteForRope()])
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda _: [rule])
    with pytest.raises(ConfigurationError, match=r"q_proj.*q_proj.*from_pretrained"):
        wrapped(lambda: AutoModelForCausalLM.from_config(config))
