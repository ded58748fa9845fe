"""examples/generate.py, and the tokens that onnxruntime gives for the same file."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import zoo

import pumice as pm

_EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"))
export = _EXAMPLE["export"]


def our_tokens(path, prompt, count, dtype=None):
    """With the model that gave them."""
    model = pm.load_onnx(path, dtype)
    return list(itertools.islice(_EXAMPLE["generate"](model, prompt), count)), model


def their_tokens(path, prompt, count):
    session, tokens, seen = zoo.session(path), list(prompt), 0
    names = [value.name for value in session.get_inputs()]
    cache = [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]]
    for _ in range(count):
        given = [tokens[seen:]], [[1] * len(tokens)], [range(seen, len(tokens))]
        logits, *cache = session.run(None, dict(zip(names, [*map(np.array, given), *cache], strict=True)))
        tokens, seen = [*tokens, int(logits[0, -1].argmax())], len(tokens)
    return tokens[len(prompt) :]
