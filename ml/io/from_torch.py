"""pm.from_torch: a PyTorch module, through its ONNX export."""

from __future__ import annotations

import contextlib
import importlib
import logging
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx import load_onnx

if TYPE_CHECKING:
    from pumice.ml.onnx.model import OnnxModel

__all__ = ["from_torch"]

log = logging.getLogger("pumice")


def from_torch(
    module: Any, example_inputs: Any, dtype: DTypeLike | None = None, engine: Engine | None = None
) -> OnnxModel:
    """A copy of a `torch.nn.Module` that runs on Pumice: call it on Matrices, and train its `parameters()`.

    `example_inputs` is one tensor, array or Matrix, or a tuple of them. Sizes that the module leaves free stay free.
    The copy computes what the module does in eval mode, and its parameters keep their names. It is the kind of model
    that `load_onnx` gives, and `dtype` is as there. Converting needs PyTorch; running or unpickling the copy does not.
    """
    try:
        torch, *_ = map(importlib.import_module, ("torch", "onnx", "onnxscript"))
    except ImportError as error:
        raise ImportError(
            f"from_torch needs torch, onnx and onnxscript ({error}). Run: pip install 'pumice[torch]'"
        ) from None
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch: module must be a torch.nn.Module, not {type(module).__name__}")
    given = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    for i, one in enumerate(given):
        if not isinstance(one, torch.Tensor | np.ndarray | Matrix):
            raise TypeError(
                f"from_torch: example input {i} must be a tensor, an array or a Matrix, not {type(one).__name__}. "
                "Wrap the module in one that supplies its other arguments."
            )
    examples = tuple(x.detach() if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x)) for x in given)
    with _evaluating(module), _quiet():
        model = load_onnx(_export(torch, module, examples), dtype, engine)
    # To ONNX, buffers, frozen parameters and constants are all initializers.
    learnt = {name for name, x in module.named_parameters(remove_duplicate=False) if x.requires_grad}
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name in learnt
    owned = dict(model.named_parameters())
    if fixed := [name for name, x in module.named_parameters() if x.requires_grad and not x.ndim and name not in owned]:
        log.warning("from_torch: %s will not be trained. Give a lone number the shape (1,).", ", ".join(fixed))
    return model


def _export(torch: Any, module: Any, examples: tuple[Any, ...]) -> bytes:
    free = tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in examples)
    for shapes in (free, None):
        try:
            # Optimizing would fold batch norms into weights, and tie parameters that happen to be equal.
            program = torch.onnx.export(
                module, examples, dynamo=True, dynamic_shapes=shapes, optimize=False, verbose=False
            )
            _rename_clashes(program.model.graph)
            return bytes(program.model_proto.SerializeToString())
        except torch.onnx.OnnxExporterError as error:
            log.debug("from_torch: the export with %s sizes failed", "free" if shapes else "fixed", exc_info=True)
            failure = error
    reason = str(failure.__cause__ or failure).strip().partition("\n")[0]
    raise ValueError(
        f"from_torch: PyTorch cannot export this {type(module).__name__}: {reason}. It must run on the example inputs, "
        "and take no branch that depends on their values."
    ) from failure


def _rename_clashes(graph: Any) -> None:
    """The exporter names a result after its operator, even where a buffer, such as `mean`, has that name."""
    taken = {*graph.initializers, *(value.name for value in graph.inputs)}
    for value in (value for node in graph for value in node.outputs if value.name):
        while value.name in taken:
            value.name += "'"
        taken.add(value.name)


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(one, one.training) for one in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for one, mode in modes:
            one.training = mode


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals and on optional packages, which our caller can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
