"""pm.from_torch: a PyTorch module as a Pumice one. The work is done in ml/torch."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.spec import FLOAT32
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.models.feeds import chosen_dtype
from pumice.ml.ops.creation import chosen_engine

if TYPE_CHECKING:
    from pumice.ml.torch.model import TorchModel

__all__ = ["from_torch"]


def _require_convertible(torch: Any, module: Any) -> None:
    for path, one in module.named_modules():
        name = f"the submodule {path!r}" if path else "module"
        if isinstance(one, torch.jit.ScriptModule):
            raise TypeError(f"from_torch: {name} is TorchScript. Pass what it was made from, or use load_onnx.")
        if one._backward_hooks or one._backward_pre_hooks:
            raise ValueError(
                f"from_torch: {name} has a backward hook, which cannot be converted. Remove it, or call register_hook "
                "on a tensor in forward."
            )
    for name, x in module.named_parameters():
        if torch.nn.parameter.is_lazy(x):
            raise ValueError(f"from_torch: the parameter {name} is lazy, and has no shape. Call the module once first.")
        if x.is_meta:
            raise ValueError(f"from_torch: the parameter {name} is on the meta device. Load the weights first.")


def from_torch(
    module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | DTypeLike | None = None,
    dtype: DTypeLike | Engine | None = None,
    engine: Engine | None = None,
    *,
    example_inputs: Any = None,
) -> TorchModel:
    """A copy of a `torch.nn.Module` that runs on Pumice: call it on Matrices, and train its `parameters()`.

    `args` and `kwargs` are an example call, with tensors, arrays or Matrices. `args` is a tuple, or one argument, and
    may be given as `example_inputs`. The copy takes and returns the module's own nests, and has its values, gradients
    and `state_dict` keys. It starts in eval mode. Sizes that the module leaves free stay free.

    `dtype` is as in `load_onnx`. With no `kwargs`, it and `engine` may follow `args` directly. Converting needs
    PyTorch; running the copy does not, and `save_model` writes it to a file.
    """
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise ImportError(f"from_torch needs PyTorch ({error}). Run: pip install 'pumice[torch]'") from None
    from pumice.ml.torch.model import TorchModel

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch: module must be a torch.nn.Module, not {type(module).__name__}")
    _require_convertible(torch, module)
    wanted: Any = dtype
    if isinstance(wanted, Engine) and engine is None:
        wanted, engine = None, wanted
    if wanted is None and isinstance(kwargs, str | type | np.dtype):
        kwargs, wanted = None, kwargs
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"from_torch: kwargs must be a dict of the module's arguments, not {type(kwargs).__name__}")
    chosen = chosen_dtype("from_torch", wanted)
    refuse_in_capture("from_torch")
    engine = chosen_engine(engine, "from_torch: engine")
    engine.require_dtype(FLOAT32 if chosen is None else chosen)
    args = args if example_inputs is None else example_inputs
    try:
        return TorchModel(module, args if type(args) in (tuple, list) else (args,), kwargs or {}, chosen, engine)
    except ValueError as error:
        if isinstance(args, Mapping) and "cannot export" in str(error):  # such as what a tokenizer gives
            raise ValueError(f"{error} To pass the dict's items by name, give it as kwargs.") from error
        raise
