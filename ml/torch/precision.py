"""Chooses the weights that are stored in float16. The pass in ml/transforms/precision.py decides the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from pumice.ml.torch.variant import Variant
from pumice.ml.transforms.precision import LARGEST, PRODUCTS, Flow, fits, need_precision

# The contract that an operator mostly becomes, where that is not its own name.
_CONTRACTS = {
    **dict.fromkeys(("addmm", "baddbmm", "bmm", "mm", "einsum"), "matmul"),
    **dict.fromkeys(("convolution", "conv3d", "conv_transpose3d"), "conv2d"),
    **dict.fromkeys(("to", "clone", "contiguous", "reshape", "pumice", "python"), "convert"),
    "scaled_dot_product_attention": "attention",
    "cat": "concat",
    "rsub": "sub",
}
_TAKE_VECTORS = {"add", "sub", "mul", "prelu", "layer_norm", "rms_norm", "group_norm"}


def narrow_weights(variant: Variant, describe: Callable[[str], tuple[float, bool]]) -> set[str]:
    """Those of products whose values fit, and vectors with a value for each channel.

    `describe` gives a weight's largest magnitude, and whether it is a vector.
    """
    steps, source = variant.graph.steps, dict(variant.weights)
    names = [
        _CONTRACTS.get(op := step.op.partition(".")[0], op) if step.view_of is None else "convert" for step in steps
    ]
    precise = need_precision([Flow(name, s.operands(), [s.slot]) for name, s in zip(names, steps, strict=True)])
    votes: dict[str, list[bool]] = defaultdict(list)
    for place, (name, step) in enumerate(zip(names, steps, strict=True)):
        weights = {source[slot]: describe(source[slot]) for slot in step.operands() if slot in source}
        if name == "convert" and len(weights) == 1 and step.op != "pumice.recurrent":
            source[step.slot] = next(iter(weights))
            continue
        if name in PRODUCTS:  # A bias that vanishes beside the products does no harm.
            suits = all(scale <= LARGEST if is_vector else fits(scale) for scale, is_vector in weights.values())
        else:
            suits = name in _TAKE_VECTORS and all(is_vector and fits(scale) for scale, is_vector in weights.values())
        for weight in weights:
            votes[weight].append(suits and place not in precise)
    return {weight for weight, all_votes in votes.items() if all(all_votes)}
