"""What PyTorch's tracers would lose or fix at one size is put into the graph as an operator of Pumice's own."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_leaves, tree_map_only

_library = torch.library.Library("pumice", "DEF")
_library.define("own_gradient(Tensor y, Tensor[] inputs, str function) -> Tensor")
_library.define(
    "recurrent(str kind, Tensor x, Tensor[] initial, Tensor[] weights, bool has_biases, int layers, float dropout, "
    "bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)
_RECURRENT = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
lock = threading.RLock()  # PyTorch's tracers keep global state


def _recurrent_results(kind: str, x: Any, initial: list[Any], *settings: Any) -> list[Any]:
    width = initial[0].shape[-1] * (1 + settings[-2])
    return [x.new_empty((*x.shape[:2], width)), *map(torch.empty_like, initial)]


for _name, _fake in (("own_gradient", lambda y, *_: torch.empty_like(y)), ("recurrent", _recurrent_results)):
    torch.library.register_fake(f"pumice::{_name}", _fake, lib=_library)
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


class _Substitutes(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    _drawn: Any = None  # the latest result of torch.rand

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # PyTorch finds a recurrent layer's shapes by unrolling it. A packed sequence has its lengths in second place.
        if function in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            initial = [args[1]] if isinstance(args[1], torch.Tensor) else list(args[1])
            return tuple(torch.ops.pumice.recurrent(_RECURRENT[function], args[0], initial, *args[2:]))
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        # `if torch.rand([]) < rate` drops a layer in training. At the usual rate of 0 it depends on no value.
        is_less = function in (torch.Tensor.lt, torch.Tensor.__lt__) and len(args) == 2 and args[0] is self._drawn
        if is_less and not args[0].ndim and type(args[1]) in (int, float) and args[1] <= 0:
            return False
        result = function(*args, **(kwargs or {}))
        if function is torch.rand:
            self._drawn = result
        return result


def _marked_apply(thread: int, function: Any, *args: Any, **kwargs: Any) -> Any:
    results = super(_SingleLevelFunction, function).apply(*args, **kwargs)
    if threading.get_ident() != thread:
        return results
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]

    def marked(y: Any) -> Any:
        return torch.ops.pumice.own_gradient(y, inputs, function.__name__) if y.is_floating_point() else y

    return tree_map_only(torch.Tensor, marked, results)


@contextlib.contextmanager
def faithfully() -> Iterator[None]:
    """For the traced call itself. The tracers record an autograd.Function's forward as if it had no backward."""
    with lock, _Substitutes():
        _SingleLevelFunction.apply = classmethod(functools.partial(_marked_apply, threading.get_ident()))
        try:
            yield
        finally:
            del _SingleLevelFunction.apply
