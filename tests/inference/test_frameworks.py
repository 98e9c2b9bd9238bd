"""Hugging Face's and Lightning's models are saved so that they need no `build`."""

import lightning
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from torch import nn

from airflow_torch import features, load_predictor, training
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.location import Location
from airflow_torch.training import huggingface
from airflow_torch.training.lightning import AirflowCallback
from tests.support.prepare import run_prepare
from tests.support.text import ids_of, save_tokenizer

IDS = torch.tensor([[3, 4, 5]])


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path / "output"))
    monkeypatch.setenv("AIRFLOW_TORCH_CHECKPOINTS", str(tmp_path / "checkpoints"))
    monkeypatch.setattr(rank_status, "result", None)
    return tmp_path / "output"


def tiny_gpt():
    config = transformers.GPT2Config(
        vocab_size=53, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config)


def assert_loads_both_ways(folder, model):
    expected = model.eval()(IDS).logits
    for loaded in (transformers.AutoModelForCausalLM.from_pretrained(folder), load_predictor(folder).model):
        torch.testing.assert_close(loaded(IDS).logits, expected)


@pytest.mark.parametrize(("dtype", "max_file_bytes"), [(torch.float32, 1 << 20), (torch.bfloat16, 1000)])
def test_a_hugging_face_model_gets_the_tokenizer_of_its_dataset(
    output, tmp_path, monkeypatch, dtype, max_file_bytes
):
    pq.write_table(pa.table({"text": ["1 2", "3"]}), source := tmp_path / "texts.parquet")
    text = features.Text("text", tokenizer=save_tokenizer(tmp_path / "tokenizer"))
    monkeypatch.setenv(
        "AIRFLOW_TORCH_DATASET", run_prepare(tmp_path / "w", source, features={"ids": text})["uri"]
    )
    with training.start() as run:
        run.save_model(run.wrap(model := tiny_gpt().to(dtype)), max_file_bytes=max_file_bytes)

    assert_loads_both_ways(output, model)
    assert transformers.AutoTokenizer.from_pretrained(output).encode("7 8") == ids_of("7 8")


def test_an_adapter_is_saved_with_its_base(output, tmp_path):
    tiny_gpt().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapter = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True, task_type="CAUSAL_LM")
    with training.start() as run:
        run.save_model(model := peft.get_peft_model(base, adapter))

    assert_loads_both_ways(output, model)


def test_the_trainers_model_has_its_tokenizer(output, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path / "tokenizer"))
    trainer = transformers.Trainer(
        tiny_gpt(),
        transformers.TrainingArguments(str(tmp_path / "own"), use_cpu=True, max_steps=1, disable_tqdm=True),
        transformers.default_data_collator,
        [{"input_ids": IDS[0], "labels": IDS[0]}],
        processing_class=tokenizer,
        callbacks=[huggingface.AirflowCallback()],
    )
    trainer.train()

    assert_loads_both_ways(output, trainer.model)
    assert transformers.AutoTokenizer.from_pretrained(output).encode("7 8") == ids_of("7 8")


class Line(lightning.LightningModule):
    def __init__(self, width, rate=0.1, api_key=None):
        super().__init__()
        self.save_hyperparameters()
        self.line = nn.Linear(width, 1)

    def training_step(self, batch):
        return self.line(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


def test_lightnings_hyperparameters_are_kept_and_build_the_module(output):
    trainer = lightning.Trainer(barebones=True, max_steps=1, accelerator="cpu", callbacks=[AirflowCallback()])
    trainer.fit(model := Line(3, 0.5, "hunter22"), torch.utils.data.DataLoader(torch.ones(2, 3)))

    record = ModelRecord.read_beside(Location.parse(output / "model.safetensors"))
    assert record.provenance["hyperparameters"] == {"width": 3, "rate": 0.5, "api_key": "***"}
    assert "hunter22" not in (output / "model-record.json").read_text()
    loaded = load_predictor(output, build_kwargs={"api_key": None}).model
    assert (loaded.hparams.rate, loaded.line.weight.tolist()) == (0.5, model.line.weight.tolist())


@pytest.mark.parametrize("callback", [AirflowCallback, huggingface.AirflowCallback])
def test_a_callback_refuses_a_wrong_build_before_the_training(callback):
    with pytest.raises(ConfigurationError, match="build must take the fitted features"):
        callback(build=Line, build_kwargs={"depth": 2})
