"""Finds the weights that can be stored in 16 bits. For float16, ml/models/precision.py decides."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from pumice.engine.ir.spec import Array
from pumice.ml.models import precision
from pumice.ml.torch.graph import Step, TorchGraph, slots_in
from pumice.ml.torch.variant import Variant
from pumice.ml.transforms.precision import Flow

# The contract that an operator mostly becomes, where that is not its own name.
_CONTRACTS = {
    **dict.fromkeys(("addmm", "baddbmm", "bmm", "mm", "einsum"), "matmul"),
    **dict.fromkeys(("convolution", "conv3d", "conv_transpose3d"), "conv2d"),
    **dict.fromkeys(("to", "clone", "contiguous", "reshape", "pumice", "python"), "convert"),
    "scaled_dot_product_attention": "attention",
    "cat": "concat",
    "rsub": "sub",
}
_WEIGHT_PLACES = {"embedding": 0, "linear": 1, "addmm.default": 2}
_TAKE_VECTORS = {"add", "sub", "mul", "prelu", "layer_norm", "rms_norm", "group_norm"}


def read_as_stored(graph: TorchGraph) -> set[int]:
    """The values that only products and embeddings read, and so need no conversion from bfloat16."""
    weights, others = set[int](), set(slots_in(graph.results))
    for step in graph.steps:
        place = _WEIGHT_PLACES.get(step.op)
        for i, x in enumerate((*step.args, *step.kwargs.values())):
            (weights if i == place else others).update(slots_in(x))
    return weights - others


def narrow_weights(variant: Variant, array: Callable[[str], Array]) -> set[str]:
    """`array` gives a weight by its name."""

    def use(step: Step) -> precision.Use:
        op = step.op.partition(".")[0]
        name, operands = _CONTRACTS.get(op, op) if step.view_of is None else "convert", step.operands()
        is_view = name == "convert" and step.op != "pumice.recurrent"
        bias = next(slots_in(step.args[:1] if op in ("addmm", "baddbmm") else step.args[2:3]), None)
        if step.op == "pumice.rebind":  # which gives its last operand
            operands = operands[::-1]
        return precision.Use(Flow(name, operands, [step.slot]), is_view, name in _TAKE_VECTORS, bias)

    uses = list(map(use, variant.graph.steps))
    read = {slot for one in uses for slot in one.flow.inputs}
    names: dict[Hashable, str] = {slot: name for slot, name in variant.weights.items() if slot in read}
    return precision.narrow_weights(uses, names, array)
