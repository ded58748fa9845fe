"""examples/generate.py gives the tokens that onnxruntime gives."""

import decoders
import pytest
import torch

pytestmark = pytest.mark.host


@pytest.mark.filterwarnings("ignore")
def test_a_small_llama_needs_no_recording_for_each_token(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.3, **sizes)
    decoders.export(transformers.LlamaForCausalLM(config), path := tmp_path / "llama.onnx")
    tokens, model = decoders.our_tokens(path, [5, 17, 3], 12)
    assert tokens == decoders.their_tokens(path, [5, 17, 3], 12) and len(set(tokens)) > 4
    assert len(list(model.graphs())) <= 3
