"""Chooses the weights that are stored in float16. The pass in ml/transforms/precision.py decides the rest."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.ml.transforms.precision import LARGEST, PRODUCTS, Flow, fits, need_precision


class Use(NamedTuple):
    """A node, as far as `narrow_weights` cares."""

    flow: Flow
    is_view: bool  # of its first input
    takes_vectors: bool  # whether a value for each channel may be in float16
    bias: Hashable = None  # the input that a product adds


def scale_of(array: Array) -> float:
    return max(float(np.max(array, initial=0)), -float(np.min(array, initial=0)))


def narrow_weights(uses: Sequence[Use], names: Mapping[Hashable, str], array: Callable[[str], Array]) -> set[str]:
    """The weights of products whose values fit, and vectors with a value for each channel.

    `names` says which of the nodes' inputs are weights in float32, and `array` gives one by its name.
    """
    precise, source = need_precision([use.flow for use in uses]), dict(names)
    scales, vectors, wide = dict[str, float](), set[str](), set[str]()
    for name in names.values():
        scales[name] = scale_of(values := array(name))
        vectors.update([name] if sum(n > 1 for n in values.shape) <= 1 else [])
    for place, ((contract, inputs, outputs), is_view, takes_vectors, bias) in enumerate(uses):
        weights = {one: source[one] for one in inputs if one in source}
        if is_view and inputs and inputs[0] in source:
            source.update(dict.fromkeys(outputs, source[inputs[0]]))
        elif place in precise:
            wide.update(weights.values())
        elif contract in PRODUCTS:  # A bias that vanishes beside the products does no harm.
            if not all(scales[w] <= LARGEST if one == bias else fits(scales[w]) for one, w in weights.items()):
                wide.update(weights.values())
        else:
            wide.update(w for w in weights.values() if not (takes_vectors and w in vectors and fits(scales[w])))
    return scales.keys() - wide
