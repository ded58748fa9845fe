"""Write down the speech in a WAV file with Whisper, whose cache of keys and values stays on the device.

    python examples/transcribe.py speech.wav                 # needs transformers and torch
    python examples/transcribe.py rede.wav --language de --model openai/whisper-small

The layers are those of transformers, brought over by pm.from_torch.
"""

from __future__ import annotations

import argparse
import wave
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn import functional as F

import pumice as pm

if TYPE_CHECKING:
    from transformers import WhisperForConditionalGeneration
    from transformers.models.whisper.modeling_whisper import WhisperAttention

Cache = list[list[torch.Tensor]]  # the keys and the values of each layer

RATE, SECONDS = 16_000, 30  # of what Whisper hears at once


def heads(attention: WhisperAttention, name: str, x: torch.Tensor) -> torch.Tensor:
    return getattr(attention, f"{name}_proj")(x).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)


def attend(
    attention: WhisperAttention, x: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, is_causal: bool = False
) -> torch.Tensor:
    y = F.scaled_dot_product_attention(heads(attention, "q", x), keys, values, is_causal=is_causal)
    return attention.out_proj(y.transpose(1, 2).flatten(2))


class Listener(torch.nn.Module):
    """From a spectrogram to the keys and values that each layer of the decoder looks at."""

    def __init__(self, whisper: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder
        self.attentions = torch.nn.ModuleList(layer.encoder_attn for layer in whisper.model.decoder.layers)

    def forward(self, features: torch.Tensor) -> Cache:
        x = self.encoder(features).last_hidden_state
        return [[heads(attention, name, x).contiguous() for name in "kv"] for attention in self.attentions]


class Writer(torch.nn.Module):
    """From the prompt, or from one more token and the cache, to the next token and a longer cache."""

    def __init__(self, whisper: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.decoder = whisper.model.decoder

    def forward(
        self, tokens: torch.Tensor, heard: Cache, bias: torch.Tensor, past: Cache | None = None
    ) -> tuple[torch.Tensor, Cache]:
        decoder, seen, present = self.decoder, past[0][0].shape[2] if past else 0, []
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[seen : seen + tokens.shape[1]]
        for i, layer in enumerate(decoder.layers):
            normal = layer.self_attn_layer_norm(x)
            new = [heads(layer.self_attn, name, normal) for name in "kv"]
            present.append([torch.cat(pair, 2) for pair in zip(past[i], new, strict=True)] if past else new)
            x = x + attend(layer.self_attn, normal, *present[i], is_causal=not past)
            x = x + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *heard[i])
            x = x + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
        logits = F.linear(decoder.layer_norm(x[:, -1:]), decoder.embed_tokens.weight, bias)
        return logits.argmax(-1), present


class Transcriber:
    def __init__(self, whisper: WhisperForConditionalGeneration, language: str = "en") -> None:
        config, settings = whisper.config, whisper.generation_config
        self.prompt, self.end = [settings.decoder_start_token_id], settings.eos_token_id
        if settings.is_multilingual:
            self.prompt += settings.lang_to_id[f"<|{language}|>"], settings.task_to_id["transcribe"]
        self.prompt.append(settings.no_timestamps_token_id)
        self.most = config.max_target_positions - len(self.prompt)
        # Some tokens are never written, and a few more are not written first.
        biases = np.zeros((2, config.vocab_size), np.float32)
        biases[:, settings.suppress_tokens or []] = biases[0, settings.begin_suppress_tokens or []] = -np.inf
        self.first_bias, self.bias = map(pm.matrix, biases)

        features = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
        self.listener = pm.from_torch(Listener(whisper).eval(), features)
        shape = 1, config.decoder_attention_heads, config.max_source_positions, -1
        heard = [
            [torch.zeros(shape[2], config.d_model).view(shape) for _ in "kv"] for _ in range(config.decoder_layers)
        ]
        self.writer = pm.from_torch(
            Writer(whisper).eval(), (torch.tensor([self.prompt]), heard, torch.tensor(biases[0]))
        )

    @pm.no_grad()
    def tokens(self, features: np.ndarray) -> list[int]:
        """The likeliest token, again and again. It is all that the host reads."""
        heard, written = self.listener(pm.matrix(features)), []
        token, past = self.writer(pm.matrix([self.prompt]), heard, self.first_bias)
        while (number := token.item()) != self.end:
            written.append(number)
            if len(written) == self.most:
                break
            token, past = self.writer(token, heard, self.bias, past)
        return written


def read_wav(path: Path | str) -> np.ndarray:
    """One channel of 16,000 samples a second, from -1 to 1."""
    with wave.open(str(path)) as file:
        channels, width, rate, frames, *_ = file.getparams()
        if width != 2 or not frames:
            raise wave.Error(f"it must hold 16-bit samples, but has {frames} of {8 * width} bits")
        audio = np.frombuffer(file.readframes(frames), "<i2").reshape(-1, channels).mean(1) / 32768
    count = max(len(audio) * RATE // rate, 1)
    return (np.fft.irfft(np.fft.rfft(audio), count) * (count / len(audio))).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wav")
    parser.add_argument("--model", default="openai/whisper-tiny", help="its name on Hugging Face, or its folder")
    parser.add_argument("--language", default="en", help="the code of the language that is spoken")
    options = parser.parse_args()
    try:
        audio = read_wav(options.wav)
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"cannot read {options.wav} as a WAV file: {error}")

    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(options.model)
    whisper = WhisperForConditionalGeneration.from_pretrained(options.model, dtype="float32")
    languages = [name.strip("<|>") for name in getattr(whisper.generation_config, "lang_to_id", ["en"])]
    if options.language not in languages:
        parser.error(f"--language must be one of {', '.join(languages)}")
    transcriber = Transcriber(whisper, options.language)
    for start in range(0, len(audio), RATE * SECONDS):
        features = processor(audio[start : start + RATE * SECONDS], sampling_rate=RATE, return_tensors="np")
        print(processor.decode(transcriber.tokens(features.input_features), skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
