"""Models that are built on the meta device, on several ranks. The checks are in the script."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.scripts.large_models import IDS
from tests.support.servers import free_port
from tests.support.training import SCRIPTS, Task

SCRIPT = SCRIPTS / "large_models.py"


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A Llama in bfloat16 and several files, and a GPT-2 in one file, without its head and its prefix."""
    folder, sizes = (
        tmp_path_factory.mktemp("pretrained"),
        {"vocab_size": 51, "bos_token_id": 0, "eos_token_id": 1},
    )
    llama = transformers.LlamaConfig(
        hidden_size=16,
        intermediate_size=34,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        **sizes,
    )
    gpt2 = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=16, **sizes)
    transformers.LlamaForCausalLM(llama).bfloat16().save_pretrained(folder / "llama", max_shard_size="4KB")
    transformers.GPT2Model(gpt2).save_pretrained(folder / "gpt2")
    assert len(list(folder.glob("llama/*.safetensors"))) > 2
    for name in ("llama", "gpt2"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / name, dtype="float32")
        torch.save(model(IDS).logits.detach(), folder / f"{name}.pt")
    return folder


@pytest.mark.slow
def test_every_strategy_on_one_node(tmp_path, pretrained):
    strategies = ["fsdp", "averaging", "sharing", "powersgd", "ddp"]
    result = Task(tmp_path, SCRIPT.read_text(), args=[str(pretrained), *strategies], nproc_per_node=3).run()

    assert result["metrics"] == {"strategies": 5}
    assert result["model_uri"] == f"{result['output_uri']}/model.safetensors.index.json"
    assert_is_gpt2(Path(result["output_uri"], "fit-1"), pretrained)


@pytest.mark.slow
def test_hsdp_on_two_nodes(tmp_path, pretrained):
    meeting = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting]
    env = os.environ | {"AIRFLOW_TORCH_OUTPUT": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    agents = [
        subprocess.Popen([*torchrun, f"--node-rank={n}", SCRIPT, pretrained, "hsdp"], env=env) for n in (0, 1)
    ]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert_is_gpt2(tmp_path, pretrained)


def assert_is_gpt2(folder, pretrained):
    shutil.copy(pretrained / "gpt2/config.json", folder)
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    torch.testing.assert_close(model(IDS).logits, torch.load(pretrained / "gpt2.pt"))
