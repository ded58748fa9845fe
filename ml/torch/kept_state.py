"""Finds the state that a module keeps between calls where a graph cannot, such as in a plain attribute.

Most attributes that a call sets do no harm: a table that is made once from sizes or weights, or a result that is kept
to be looked at. Where one call leaves a doubt, the module is traced through further calls, to see what they read.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pumice.ml.torch.attributes import Change, Snapshot, items_of, tensors_in

_READS_NO_VALUES = re.compile(r"new(_|$)|.*_like$")
_READS_FIRST_ONLY = re.compile(r"to$|.*_as$")
_DRAWS = re.compile("rand|uniform|normal|bernoulli|multinomial")


def _memories(value: Any) -> set[Any]:
    found = tensors_in(value).values()
    return {x.untyped_storage() for x in found if x.layout == torch.strided and torch._C._has_storage(x)}


def _is_write(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name.startswith("__"):
        return name == "__setitem__" or function == torch.Tensor.data.__set__
    return name.endswith("_") and name not in ("requires_grad_", "detach_", "share_memory_")


class Call(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """What one traced call has done. Tensors are known by their storages."""

    def __init__(self, module: Any, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._before = Snapshot(module)
        self._weights = _memories([*module.parameters(), *module.buffers()])
        self.varying = _memories(list(inputs))  # with all that is computed from their values, or drawn
        self.read, self.written = set[Any](), set[Any]()
        self.log: list[Any] = []  # its operators, and their Python numbers
        self.changes: list[Change] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the body of a torch.cond, which can change nothing
            return function(*args, **(kwargs or {}))
        name, is_write = getattr(function, "__name__", ""), _is_write(function)
        self.written |= _memories(args[:1]) & self._weights if is_write else set()
        result = function(*args, **(kwargs or {}))
        if made := _memories(args[:1] if is_write else result):
            given = [] if _READS_NO_VALUES.match(name) else tree_leaves((args, kwargs))
            read = _memories(given[:1] if _READS_FIRST_ONLY.match(name) else given)
            self.read |= read if is_write else read - made  # A view reads nothing yet.
            if not read.isdisjoint(self.varying) or _DRAWS.search(name):
                self.varying |= made
            self.note(name, (args, kwargs))
        return result

    def note(self, name: str, values: Any) -> None:
        numbers = [x for x in tree_leaves(values) if type(x) in (bool, int, float, slice)]
        self.log.append((name, repr(numbers)))

    def finish(self, result: Any) -> None:
        self.note("return", result)
        self.read |= _memories(result)
        self.changes = [one for one in self._before.changes() if not _is_same(one.old, one.new)]

    def counters(self) -> list[str]:
        return [name for name, _, new in self.changes if type(new) in (int, float)]

    def leaves_doubt(self) -> bool:
        if self.counters() or (self.written and self.changes):
            return True
        return any(_memories(new) & self.varying or _memories(old) & self.read for _, old, new in self.changes)


def _geometry(x: Any) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    return str((x.dtype, x.shape, x.stride(), x.storage_offset()) if x.layout == torch.strided else x.shape)


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return _memories(old) == _memories(new) and _geometry(old) == _geometry(new)
    if type(old) is type(new) and isinstance(old, list | tuple | dict):
        olds, news = items_of(old), items_of(new)
        return list(olds) == list(news) and all(x is news[key] or _is_same(x, news[key]) for key, x in olds.items())
    return type(old) is type(new) and type(old) in (int, float, str) and old == new


def lost_state(call: Callable[[], Call]) -> str | None:
    """What a graph of the first call would get wrong in later ones. `call` traces one more."""
    first, second = call(), call()
    replaced = _memories([old for _, old, _ in second.changes])
    for name, _, new in first.changes:
        if _memories(new) & second.read & (first.varying | replaced):
            return (
                f"keeps state between calls in {name!r}. Pass it in and return it, or make it a buffer with "
                "register_buffer and keep its shape"
            )
    if first.changes and first.written - second.written:
        return (
            f"sets its weights only in its first call, and then changes {first.changes[0].name!r}. Call it once first"
        )
    if (counters := second.counters()) and call().log != second.log:
        return f"changes the Python number {counters[0]!r} in each call, and computes with it. Make that a buffer"
    return None


class NoWrites(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """For a module's own `train`, which runs in no graph."""

    def __init__(self, module: Any, mode: bool) -> None:
        super().__init__()
        self._mode, weights = mode, (*module.named_parameters(), *module.named_buffers())
        self._names = {memory: name for name, x in weights for memory in _memories(x)}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_write(function) and (written := _memories(args[:1]) & self._names.keys()):
            method, advice = ("train()", "") if self._mode else ("eval()", ", or call eval() before converting it")
            raise ValueError(
                f"from_torch: the module's {method} changes {self._names[written.pop()]!r}, as a LoRA layer that "
                f"merges its weights does, and a converted model cannot follow that. Turn the merging off{advice}."
            )
        return function(*args, **(kwargs or {}))
