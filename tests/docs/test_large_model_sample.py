import torch
from transformers import LlamaConfig, LlamaForCausalLM

from airflow_torch import training
from tests.docs.test_loop_samples import samples


@samples("large-models#models-larger-than-a-host")
def test_a_pretrained_model_passes_through(stage):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    pretrained = LlamaForCausalLM(config := LlamaConfig(vocab_size=9, **sizes))
    pretrained.save_pretrained(stage.folder / "models/llama")
    stage.run()

    training.load_model(saved := LlamaForCausalLM(config), stage.folder / "airflow-torch-output")
    torch.testing.assert_close(saved.state_dict(), pretrained.state_dict(), rtol=0, atol=0)
