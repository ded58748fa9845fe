"""What PyTorch's tracers would lose, fix at one size or dwell on goes into the graph as an operator of our own."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, set_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn.modules import batchnorm, transformer
from torch.utils.checkpoint import CheckpointFunction

_library = torch.library.Library("pumice", "DEF")
# The trace of an autograd.Function's backward lies between these two.
_library.define("begin_backward(Tensor[] outputs) -> Tensor[]")
_library.define(
    "own_gradient(Tensor[] outputs, Tensor[] inputs, Tensor[] incoming, Tensor?[] grads, str name, str problem) "
    "-> Tensor[]"
)
_library.define(
    "recurrent(str kind, Tensor x, Tensor[] initial, Tensor[] weights, bool has_biases, int layers, float dropout, "
    "bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)
_library.define(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor variance, bool training, float momentum, "
    "float eps) -> Tensor"
)
_library.define("batched_nms(Tensor boxes, Tensor scores, Tensor classes, float threshold) -> Tensor")
OWN_GRADIENT = torch.ops.pumice.own_gradient.default
_RECURRENT = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
lock = threading.RLock()  # PyTorch's tracers keep global state


def _recurrent_results(kind: str, x: Any, initial: list[Any], *settings: Any) -> list[Any]:
    width = initial[0].shape[-1] * (1 + settings[-2])
    return [x.new_empty((*x.shape[:2], width)), *map(torch.empty_like, initial)]


def _alike(outputs: list[Any], *rest: Any) -> list[Any]:
    return list(map(torch.empty_like, outputs))


def _some_places(x: Any, *rest: Any) -> Any:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    """torchvision's chooses between two methods by the number of boxes, which an export does not know."""
    if not torch._guards.detect_fake_mode([boxes]):  # on another thread
        from torchvision.ops.boxes import _batched_nms_vanilla  # type: ignore[import-not-found]

        return _batched_nms_vanilla(boxes, scores, idxs, iou_threshold)
    return torch.ops.pumice.batched_nms(boxes, scores, idxs, iou_threshold)


def _batch_norm_forward(self: Any, plain: Any, input: Any) -> Any:
    """With no momentum, PyTorch's own reads the count of batches on the host."""
    if self.momentum is not None or not (self.training and self.track_running_stats):
        return plain(self, input)
    self._check_input_dim(input)
    mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
    y = torch.nn.functional.batch_norm(input, mean, variance, self.weight, self.bias, True, 1.0, self.eps)
    count = self.num_batches_tracked.add_(1)
    self.running_mean.add_((mean - self.running_mean) / count)
    self.running_var.add_((variance - self.running_var) / count)
    return y


for _name, _fake in (
    ("begin_backward", _alike),
    ("own_gradient", _alike),
    ("recurrent", _recurrent_results),
    ("batch_norm", lambda x, *rest: torch.empty_like(x)),
    ("batched_nms", _some_places),
):
    torch.library.register_fake(f"pumice::{_name}", _fake, lib=_library)


class _Substitutes(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._drawn: Any = None  # the latest result of torch.rand
        self._frozen: dict[int, tuple[Any, Any]] = {}  # by their ids: tensors, with the proxies that have gradients
        self.is_in_backward = False  # of an autograd.Function
        self.given_data: list[Any] = []  # the tensors whose `data` has been set

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # PyTorch finds a recurrent layer's shapes by unrolling it. A packed sequence has its lengths in second place.
        if function in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            initial = [args[1]] if isinstance(args[1], torch.Tensor) else list(args[1])
            return tuple(torch.ops.pumice.recurrent(_RECURRENT[function], args[0], initial, *args[2:]))
        # PyTorch finds a batch norm's shape by decomposing it, which takes half of a convolutional network's export.
        if function is torch.nn.functional.batch_norm and len(args) == 3 and not kwargs["training"]:
            x, mean, variance = args
            if mean is not None and x.ndim > 1:
                weight, bias, eps = kwargs["weight"], kwargs["bias"], kwargs["eps"]
                return torch.ops.pumice.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)
        if self.is_in_backward and function in (torch.autograd.backward, torch.autograd.grad, torch.Tensor.backward):
            raise NotImplementedError("it calls autograd itself")
        if function is torch.Tensor.register_hook:
            _hook(*args, **(kwargs or {}))
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            return self.set_data(*args)
        # `if torch.rand([]) < rate` drops a layer in training. At the usual rate of 0 it depends on no value.
        is_less = function in (torch.Tensor.lt, torch.Tensor.__lt__) and len(args) == 2 and args[0] is self._drawn
        if is_less and not args[0].ndim and type(args[1]) in (int, float) and args[1] <= 0:
            return False
        result = function(*args, **(kwargs or {}))
        if function is torch.rand:
            self._drawn = result
        if torch.compiler.is_dynamo_compiling() or (mode := get_proxy_mode()) is None:
            return result
        if function in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__):
            self._follow_requires_grad(args[0], mode.tracer)
        elif args and result is args[0] and type(result) is torch.Tensor:
            # A real tensor, as from a cast that changes nothing. The tracer would take it for another from here on.
            mode.tracer.tensor_tracker.pop(result, None)
        return result

    def _follow_requires_grad(self, x: Any, tracer: Any) -> None:
        """The tracers record nothing when a forward freezes a weight."""
        if x.requires_grad and id(x) in self._frozen:
            set_proxy_slot(x, tracer, self._frozen.pop(id(x))[1])
        elif not x.requires_grad and id(x) not in self._frozen and (proxy := get_proxy_slot(x, tracer, None)):
            self._frozen[id(x)] = x, proxy
            _read_as(x, x.detach())

    def set_data(self, x: Any, new: Any) -> None:
        """From here on, x has the new values and its old gradient history."""
        if x.dtype != new.dtype or not have_one_shape(x, new):
            raise NotImplementedError("a tensor's `data` may be set only to one of the same shape and dtype")
        is_alias = x.untyped_storage() is new.untyped_storage()
        if is_alias and statically_known_true(sym_eq(*((*y.stride(), y.storage_offset()) for y in (x, new)))):
            return  # as in `x.data *= 2`
        with torch.enable_grad():
            made = _WithData.apply(x, new)
        x.data = made
        _read_as(x, made)
        self.given_data.append(x)


def have_one_shape(a: Any, b: Any) -> bool:
    return bool(statically_known_true(sym_eq(a.shape, b.shape)))


class _WithData(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, new: Any) -> Any:
        return new.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None]:
        return grad, None


class _Hooked(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, hook: Any) -> Any:
        ctx.hook = hook
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None]:
        return grad if (new := ctx.hook(grad)) is None else new, None


def _read_as(x: Any, other: Any) -> None:
    """From here on, the graph reads the other wherever it is given x."""
    tracer = get_proxy_mode().tracer
    set_proxy_slot(x, tracer, get_proxy_slot(other, tracer))


def add_hook(x: Any, hook: Any) -> None:
    """To a tensor that nothing has used yet."""
    _read_as(x, _Hooked.apply(x, hook))


def _hook(x: Any, hook: Any) -> None:
    node = get_proxy_slot(x, get_proxy_mode().tracer).proxy.node
    if node.op == "placeholder" or any("sym_" not in str(user.target) for user in node.users):
        raise NotImplementedError("register_hook is supported only on a result that nothing has used yet")
    add_hook(x, hook)


class _Context:
    """Stands for a Function's `ctx`. Unlike the real one, it keeps what is saved though no input needs a gradient."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_float, args))
        self.saved_tensors = self.dirty_tensors = self.non_differentiable = tuple[Any, ...]()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """There is no forward-mode differentiation."""

    def set_materialize_grads(self, value: bool) -> None:
        """A result that nothing has used always has zeros as its gradient."""


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _traced_backward(function: Any, ctx: _Context, results: Sequence[Any], mode: _Substitutes) -> tuple[Any, ...]:
    """The stand-ins for the results' gradients, the gradients of the float inputs, and what went wrong."""
    incoming = torch.ops.pumice.begin_backward([y for y in results if isinstance(y, torch.Tensor)])
    each, mode.is_in_backward = iter(incoming), True
    try:
        backward = function.backward if function.vjp is _SingleLevelFunction.vjp else function.vjp
        grads = backward(ctx, *(next(each) if isinstance(y, torch.Tensor) else None for y in results))
        grads = grads if isinstance(grads, tuple | list) else (grads,)
        return incoming, [grads[i] for i, needs in enumerate(ctx.needs_input_grad) if needs], ""
    except Exception as error:  # The forward is of use without it.
        return incoming, [], str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    finally:
        mode.is_in_backward = False


def _apply(thread: int, mode: _Substitutes, function: Any, *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() != thread or get_proxy_mode() is None:  # or inside an operator that is traced whole
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    if function is CheckpointFunction:  # which changes no value, only what is kept
        return args[0](*args[2:])
    ctx, learns = _Context(args), torch.is_grad_enabled()
    with torch.no_grad():
        if function.setup_context is _SingleLevelFunction.setup_context:
            made = function.forward(ctx, *args, **kwargs)
        else:
            function.setup_context(ctx, args, made := function.forward(*args, **kwargs))
        results = list(made) if isinstance(made, tuple) else [made]
        if not (learns and any(map(_is_float, results)) and any(ctx.needs_input_grad)):
            return made
        incoming, grads, problem = _traced_backward(function, ctx, results, mode)
    places = [i for i, y in enumerate(results) if isinstance(y, torch.Tensor)]
    inputs = list(filter(_is_float, args))
    marked = OWN_GRADIENT([results[i] for i in places], inputs, incoming, grads, function.__name__, problem)
    for i, y in zip(places, marked, strict=True):
        if any(results[i] is x for x in ctx.dirty_tensors):
            results[i].copy_(y)
        else:
            results[i] = y.detach() if any(results[i] is x for x in ctx.non_differentiable) else y
    return getattr(type(made), "_make", tuple)(results) if isinstance(made, tuple) else results[0]


def _convert_module(self: Any, plain: Any, thread: int, convert: Any, *args: Any, **kwargs: Any) -> Any:
    """The exporter fails on a `module.to(...)` in a forward, even on the usual one, which changes nothing."""
    weights = *self.parameters(), *self.buffers()
    if threading.get_ident() == thread and all(convert(x.detach()).dtype == x.dtype for x in weights):
        return self
    return plain(self, convert, *args, **kwargs)


@contextlib.contextmanager
def faithfully() -> Iterator[_Substitutes]:
    """For the traced call itself. The tracers record an autograd.Function's forward as if it had no backward."""
    with lock, _Substitutes() as mode, contextlib.ExitStack() as undo:
        # Others have imported this function by name, so its code is replaced.
        if function := getattr(sys.modules.get("torchvision.ops.boxes"), "batched_nms", None):
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _batched_nms.__code__
        # This one reads a mask's values, only for a hint that lets PyTorch choose a kernel.
        undo.callback(setattr, transformer, "_detect_is_causal_mask", transformer._detect_is_causal_mask)
        transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
        undo.callback(setattr, batchnorm._BatchNorm, "forward", plain := batchnorm._BatchNorm.forward)
        batchnorm._BatchNorm.forward = functools.partialmethod(_batch_norm_forward, plain)
        _SingleLevelFunction.apply = classmethod(functools.partial(_apply, threading.get_ident(), mode))
        undo.callback(delattr, _SingleLevelFunction, "apply")
        # The tracers record no_grad(), but not inference_mode().
        undo.callback(setattr, torch._C, "_InferenceMode", real := torch._C._InferenceMode)
        thread = threading.get_ident()
        torch._C._InferenceMode = lambda on: torch.no_grad() if on and threading.get_ident() == thread else real(on)
        undo.callback(setattr, torch.nn.Module, "_apply", convert := torch.nn.Module._apply)
        torch.nn.Module._apply = functools.partialmethod(_convert_module, convert, thread)
        yield mode
