"""Continue a text with a language model, whose cache of keys and values stays on the device.

    python examples/generate.py "The lighthouse keeper"                # needs transformers and torch
    python examples/generate.py "Why is the sky blue?" --model HuggingFaceTB/SmolLM2-135M-Instruct

The model is exported to an .onnx file in the current folder the first time. --onnx may name a file that is there
already, such as one with 4-bit weights, if its inputs and outputs have the names that Hugging Face's exporter gives.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import pumice as pm

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from pumice.ml.onnx.model import OnnxModel

PAST = "past_key_values."


def export(model: PreTrainedModel, path: Path) -> None:
    """A decoder from transformers, as a function from new tokens and a cache to the next logits and a longer cache."""
    import torch
    from transformers import DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(
            self, input_ids: torch.Tensor, attention_mask: torch.Tensor, position_ids: torch.Tensor, *past: torch.Tensor
        ) -> tuple[torch.Tensor, ...]:
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            given = {"attention_mask": attention_mask, "position_ids": position_ids, "past_key_values": cache}
            logits = self.model(input_ids, **given, use_cache=True, logits_to_keep=1).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    tokens = torch.ones(1, 8, dtype=torch.long)
    with torch.no_grad():
        layers = model.eval()(tokens[:, :5], use_cache=True).past_key_values.layers
    past = {f"{PAST}{i}.{name}": getattr(one, f"{name}s") for i, one in enumerate(layers) for name in ("key", "value")}
    inputs = {"input_ids": tokens[:, 5:], "attention_mask": tokens, "position_ids": torch.arange(5, 8)[None], **past}
    lengths = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    torch.onnx.export(
        Step().eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["logits", *(name.replace(PAST, "present.") for name in past)],
        dynamic_axes=lengths | {name: {2: "past"} for name in past},
        opset_version=17,
        dynamo=False,
    )


class Generator:
    """A whole step is one captured call, from the last token and the cache to the next token and the longer cache."""

    def __init__(self, model: OnnxModel) -> None:
        inputs, outputs = model.get_inputs(), [value.name.replace("present.", PAST) for value in model.get_outputs()]
        names = [value.name for value in inputs]
        empty = {x.name: pm.zeros((1, x.shape[1], 0, x.shape[3]), x.dtype) for x in inputs if x.name.startswith(PAST)}
        pasts = tuple(empty)

        def step(tokens: pm.Matrix, *cache: pm.Matrix) -> tuple[pm.Matrix, ...]:
            seen, total = cache[0].shape[2], cache[0].shape[2] + tokens.shape[1]
            given = dict(zip(pasts, cache, strict=True), input_ids=tokens, use_cache_branch=np.array([bool(seen)]))
            given |= {"attention_mask": pm.ones((1, total), "int64"), "position_ids": pm.arange(seen, total)[None]}
            results = dict(zip(outputs, model(*map(given.get, names)), strict=True))
            return results["logits"][:, -1:].argmax(-1), *map(results.get, pasts)

        self.step, self.empty_cache = pm.capture(step), list(empty.values())
        self.join = pm.capture(lambda *tokens: pm.concat(tokens, 1))

    def __call__(self, prompt: Sequence[int], count: int, at_once: int = 32) -> Iterator[int]:
        """The likeliest next token, `count` times. The host reads only those, several at once.

        It starts a few more steps before it reads, so the device has work meanwhile.
        """
        state, unread, ready = (pm.matrix([prompt]), *self.empty_cache), [], []
        for _ in range(count):
            if len(unread) == at_once:
                ready, unread = [self.join(*unread)] if at_once > 1 else unread, []
            with pm.no_grad():
                state = self.step(*state)
            unread.append(state[0])
            if ready and len(unread) == min(at_once, 4):
                yield from ready.pop().tolist()[0]
        for tokens in (*ready, *unread):
            yield from tokens.tolist()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on Hugging Face, or its folder")
    parser.add_argument("--onnx", type=Path, help="the exported model; written if it is not there")
    parser.add_argument("--dtype", choices=["float16", "float32"])
    parser.add_argument("--tokens", type=int, default=40, help="the most to add")
    options = parser.parse_args()

    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(options.model), options.text
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer(text, add_special_tokens=not tokenizer.chat_template)["input_ids"]
    if not prompt:
        parser.error("the text is empty")
    path = options.onnx or Path(f"{Path(options.model).name}.onnx")
    if not path.exists():
        export(AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"), path)

    model, tokens, shown = pm.load_onnx(path, options.dtype), [], ""
    at_once = {"discrete": 32, "integrated": 8}.get(model.engine.device.kind, 1)  # A slow device shows tokens sooner.
    for token in Generator(model)(prompt, options.tokens, at_once):
        if token == tokenizer.eos_token_id:
            break
        tokens.append(token)
        whole = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # a character may take several tokens
        print(whole[len(shown) :], end="", flush=True)
        shown = whole
    print()


if __name__ == "__main__":
    main()
