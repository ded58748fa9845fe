"""transformers' `generate` with its cache, on published models, compiled with the back end."""

from __future__ import annotations

import argparse
import time
from typing import Any
from unittest import mock

import torch
import transformers

from pumice.ml.transforms.function import CompiledFunction

TOKENS, WARM_TOKENS = 24, 6  # Every recording must have been made by the time of the first few tokens.


def distilgpt2() -> tuple[transformers.PreTrainedModel, list[torch.nn.Module], dict[str, Any]]:
    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(["The keeper of the lighthouse"], return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, [model], dict(prompt)


def whisper_tiny() -> tuple[transformers.PreTrainedModel, list[torch.nn.Module], dict[str, Any]]:
    name, seconds = "openai/whisper-tiny", torch.arange(48_000) / 16_000
    sound = torch.sin(900 * seconds * (1 + seconds)) * torch.sin(9 * seconds) ** 2
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return model, [model, model.get_encoder()], {**features, "language": "en"}


MODELS = {"distilgpt2": distilgpt2, "whisper-tiny": whisper_tiny}


def check(name: str) -> bool:
    model, parts, inputs = MODELS[name]()
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, **inputs}
    wanted, recordings, times = model.generate(**settings), [], []
    for part in parts:
        part.compile(backend="pumice")

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        recordings.append(record.call_count), times.append(time.perf_counter())
        return scores

    with mock.patch.object(CompiledFunction, "_record", autospec=True, side_effect=CompiledFunction._record) as record:
        got = model.generate(**settings, logits_processor=transformers.LogitsProcessorList([note]))
    late, each = recordings[-1] - recordings[WARM_TOKENS], (times[-1] - times[WARM_TOKENS]) / (TOKENS - WARM_TOKENS - 1)
    is_right = got.equal(wanted) and recordings[0] > 0 and not late
    print(
        f"{'ok' if is_right else 'FAILED'}  {name}: {TOKENS} tokens, {'' if got.equal(wanted) else 'not '}PyTorch's; "
        f"{recordings[-1]} recordings, {late} of them after token {WARM_TOKENS}; {1e3 * each:.0f} ms a token",
        flush=True,
    )
    return is_right


def passes(options: argparse.Namespace) -> bool:
    transformers.logging.set_verbosity_error()
    return all([check(name) for name in options.names or MODELS])  # noqa: C419
