"""Finds everything in a model that cannot run, so that one error can list it all."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from pumice.ml.onnx import nodes
from pumice.ml.onnx.converters import CONVERTERS, parameters
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode, type_name
from pumice.ml.onnx.locations import described
from pumice.ml.onnx.subgraphs import all_nodes

FIRST_OPSET, LAST_OPSET = 6, 29
_NAMED = 5  # nodes, for each problem
_MOST_OUTPUTS = {
    "Attention": 4,
    "BatchNormalization": 3,
    "CausalConvWithState": 2,
    "Dropout": 2,
    "DynamicQuantizeLinear": 3,
    "GRU": 2,
    "LSTM": 3,
    "LayerNormalization": 3,
    "LinearAttention": 3,
    "MaxPool": 2,
    "RNN": 2,
    "SimplifiedLayerNormalization": 2,
    "SoftmaxCrossEntropyLoss": 2,
    "Split": 2**31,
    "TopK": 2,
    "Unique": 4,
    "com.microsoft::Attention": 2,
    "com.microsoft::EmbedLayerNormalization": 3,
    "com.microsoft::GroupQueryAttention": 3,
    "com.microsoft::MultiHeadAttention": 3,
    "com.microsoft::SimplifiedLayerNormalization": 2,
    "com.microsoft::SkipLayerNormalization": 4,
    "com.microsoft::SkipSimplifiedLayerNormalization": 4,
    "pumice.Loop": 2**31,
}


def claimed() -> list[str]:
    """The operators of ONNX that are supported."""
    nodes.register()
    return sorted({"Constant", *(op for op in CONVERTERS if not op.startswith("pumice."))})


def _opset_problem(op: str, opset: int) -> str | None:
    """Outside the known opsets, an operator runs if its definition is that of a known one."""
    nearest = min(max(opset, FIRST_OPSET), LAST_OPSET)
    if nearest == opset or "::" in op or op.startswith("pumice."):  # another domain has versions of its own
        return None
    import onnx

    try:
        if onnx.defs.get_schema(op, opset).since_version == onnx.defs.get_schema(op, nearest).since_version:
            return None
    except onnx.defs.SchemaError:
        pass
    return f"in opset {opset} (export with an opset from {FIRST_OPSET} to {LAST_OPSET}, or use onnx.version_converter)"


def _fits(value: Any, annotation: Any) -> bool:
    """Whether an attribute is what the converter's annotation asks for."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return isinstance(value, int | str) and value in arguments
    if origin in (Union, UnionType):
        return any(_fits(value, one) for one in arguments)
    if origin in (Sequence, list):
        return isinstance(value, list) and all(_fits(one, arguments[0]) for one in value)
    if annotation in (Any, inspect.Parameter.empty) or not isinstance(kind := origin or annotation, type):
        return True
    return isinstance(value, int | float if kind is float else kind)


def _problems(node: OnnxNode, graph: OnnxGraph) -> Iterator[str]:
    if (converter := CONVERTERS.get(node.op)) is None:
        yield ""
        return
    if problem := _opset_problem(node.op, graph.opset):
        yield problem
        return
    accepted = parameters(converter.run)
    for name, value in node.attributes.items():
        if name not in accepted or name == "context" or value is None:
            yield f"with the attribute {name}"
        elif not _fits(value, accepted[name].annotation):
            yield f"with {name}={value!r}"
        elif name in ("to", "dtype", "output_datatype") and value not in ELEMENT_TYPES:
            yield f"with {name}={type_name(value)}"
        elif isinstance(value, np.ndarray) and value.dtype not in ELEMENT_TYPES.values():
            yield f"with a {name} of {value.dtype}"
    for place, name in enumerate(node.inputs):
        x = graph.constants.get(name)
        if x is not None and x.dtype not in ELEMENT_TYPES.values() and place not in converter.sizes:
            yield f"on {x.dtype}"
    positional = [one for one in accepted.values() if one.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    variadic = any(one.kind is inspect.Parameter.VAR_POSITIONAL for one in accepted.values())
    given = {
        "context",
        *node.attributes,
        *(one.name for one, name in zip(positional, node.inputs, strict=False) if name),
    }
    for one in accepted.values():
        if one.default is one.empty and one.kind is not one.VAR_POSITIONAL and one.name not in given:
            yield f"without its {one.name}"
    if (len(node.inputs) > len(positional) and not variadic) or (variadic and not all(node.inputs or [""])):
        yield f"with {len(node.inputs)} inputs"
    if not 1 <= len(node.outputs) <= _MOST_OUTPUTS.get(node.op, 1):
        yield f"with {len(node.outputs)} outputs"
    is_well_typed = all(name in accepted and _fits(x, accepted[name].annotation) for name, x in node.attributes.items())
    if converter.refuses and is_well_typed and (problem := converter.refuses(node, graph)):
        yield problem


def unsupported(graph: OnnxGraph) -> list[str]:
    """A line for each kind of problem."""
    found: dict[str, list[str]] = defaultdict(list)
    nodes.register(node.op for node in graph.nodes)
    for node in all_nodes(graph):
        for problem in dict.fromkeys(_problems(node, graph)):
            found[f"{node.op} {problem}".strip()].append(described(node.name))
    lines = [
        f"{problem}: node{'s' * (len(names) > 1)} {', '.join(names[:_NAMED])}"
        + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
        for problem, names in found.items()
    ]
    for kind, values in (("input", graph.inputs), ("output", graph.outputs)):
        # An output may leave its type unsaid.
        typed = [value for value in values if kind == "input" or value.type not in ("None", "tensor(undefined)")]
        lines += [f"{value.type}: {kind} {value.name!r}" for value in typed if value.dtype is None]
    return lines
