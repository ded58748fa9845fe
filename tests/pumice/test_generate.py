"""The examples that generate give the tokens that onnxruntime and PyTorch give."""

import types

import decoders
import pytest
import torch

pytestmark = pytest.mark.host


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_small_llama_needs_no_recording_for_each_token(is_fused, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.3, **sizes)
    llama, path = transformers.LlamaForCausalLM(config), tmp_path / "llama.onnx"
    decoders.fused(llama, path, "float32") if is_fused else decoders.export(llama, path)
    tokens, generator = decoders.our_tokens(path, [5, 17, 3], 12)
    assert tokens == decoders.their_tokens(path, [5, 17, 3], 12) and len(set(tokens)) > 4
    assert all(list(generator([5, 17, 3], 12, at_once)) == tokens for at_once in (1, 2, 5))
    assert [graph.extends for graph in generator.step.graphs()] == [True, False]


@pytest.mark.filterwarnings("ignore")
def test_a_small_whisper_writes_pytorchs_tokens_with_a_cache_that_grows_in_place():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        vocab_size=99, d_model=16, num_mel_bins=4, max_source_positions=10, max_target_positions=14, init_std=0.5,
        pad_token_id=0, **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )  # fmt: skip
    whisper, features = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 4, 20)
    torch.nn.init.normal_(whisper.model.decoder.layer_norm.weight)  # or it would repeat its last token
    whisper.generation_config = types.SimpleNamespace(
        decoder_start_token_id=1, no_timestamps_token_id=2, eos_token_id=0, is_multilingual=False,
        suppress_tokens=[0], begin_suppress_tokens=None,
    )  # fmt: skip
    transcriber, want = decoders.TRANSCRIBE["Transcriber"](whisper), [1, 2]
    while len(want) < 14:
        want.append(1 + int(whisper(features, decoder_input_ids=torch.tensor([want])).logits[0, -1, 1:].argmax()))
    assert transcriber.tokens(features.numpy()) == want[2:] and len(set(want)) > 4
    graphs = list(transcriber.writer.graphs())
    assert len(graphs) <= 4 and any(graph.extends for graph in graphs)
