"""Module: a function with parameters, buffers and modules inside it, under PyTorch's names."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from sys import _getframe
from typing import Any, NamedTuple, TypeVar

from numpy.typing import DTypeLike

from pumice.engine.hooks.context import TOP, context, hooked, recordings
from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.spec import DType
from pumice.ml.core import arguments, guards
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.core.module_paths import forget_models, scope_of
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.nn.loading import copy_all, listed
from pumice.ml.nn.parameter import Parameter

Self = TypeVar("Self", bound="Module")
_TABLES = ("_parameters", "_buffers", "_modules")
_ABSENT = object()
_MAX_DEPTH = 8  # of the tuples that are compared, to see whether setting an attribute changes it


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Subclass it, assign Parameters and Modules to attributes in `__init__`, and write `forward`.

    A captured function that uses a module is recorded again when one of the module's attributes is set.
    """

    _parameters: dict[str, Matrix | None]
    _buffers: dict[str, Matrix | None]
    _modules: dict[str, Module | None]
    _unsaved: set[str]  # buffers that are left out of the state
    _training: bool
    _revision: int

    def __init__(self) -> None:
        vars(self).update(_parameters={}, _buffers={}, _modules={}, _unsaved=set(), _training=True, _revision=0)
        if (capture := current_tracer()) is not None:
            # Keeps a module that the function makes alive, or its death would have every call recorded anew.
            capture.guards.add(self, "_itself")

    @property
    def _itself(self) -> Module:
        return self

    def _watch(self) -> None:
        if (capture := current_tracer()) is not None:
            capture.guards.add(self, "_training")
            capture.guards.add(self, "_revision")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method, so it cannot be called")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recordings and context.tracer is not None:
            self._watch()
        elif not hooked:
            return self.forward(*args, **kwargs)
        # Traces and captures note the module's path. This is inline because a call would slow every traced layer.
        position = context.position
        outer = position.scope
        try:
            caller = _getframe(1)
            scope = outer.calls[id(self)][caller.f_lasti]
        except KeyError:
            scope = TOP  # which has no caller
        except ValueError:  # No Python code called the module.
            scope, caller = TOP, _getframe()
        try:
            position.scope = scope if scope.caller is caller.f_code else scope_of(self, outer, caller)
            return self.forward(*args, **kwargs)
        finally:
            position.scope = outer

    # Attributes

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        if "_modules" in own and (
            name in (table := own["_modules"])
            or name in (table := own["_parameters"])
            or name in (table := own["_buffers"])
        ):
            if recordings:
                self._watch()
                if isinstance(table[name], Module):
                    table[name]._watch()
            return table[name]
        hint = "" if "_modules" in own else ". Call super().__init__() first."
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")

    def _pair(self, table: dict[str, Any], first: str, second: str) -> tuple[Any, Any]:
        """Two attributes that are usually in that table. Python reaches __getattr__ only after a slow search."""
        if first in table and second in table and not recordings:
            return table[first], table[second]
        return getattr(self, first), getattr(self, second)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            object.__setattr__(self, name, value)
            self._changed()
        elif hasattr(getattr(type(self), name, None), "__set__"):
            object.__setattr__(self, name, value)
        elif isinstance(value, Parameter | Module):
            self._put("_parameters" if isinstance(value, Parameter) else "_modules", name, value)
        else:
            self._put(next((table for table in _TABLES if name in vars(self).get(table, ())), None), name, value)

    def __delattr__(self, name: str) -> None:
        home = self._home(name)
        if name not in home:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if home is not vars(self):
            self._refuse_rebinding(name, home[name], None)
        self._changed(moves=_is_structure(name, home.pop(name)))

    def _home(self, name: str) -> dict[str, Any]:
        own = vars(self)
        return next((own[table] for table in _TABLES if name in own.get(table, ())), own)

    def _put(self, table: str | None, name: str, value: Any) -> None:
        own, where = vars(self), f"{type(self).__name__}.{name}"
        if table is not None:
            if table not in own:
                raise AttributeError(f"{where} cannot be set yet. Call super().__init__() first.")
            if hasattr(type(self), name):
                raise AttributeError(f"{where} would be hidden by the class's own {name!r}. Choose another name.")
            kind = {"_parameters": Parameter, "_buffers": Matrix, "_modules": Module}[table]
            if value is not None and not isinstance(value, kind):
                hint = " To change its values, use copy_ under no_grad()." if kind is Parameter else ""
                raise TypeError(f"{where} must be a {kind.__name__} or None, not {type(value).__name__}.{hint}")
        home, target = self._home(name), own if table is None else own[table]
        old = home.get(name, _ABSENT)
        if home is target and (old is value or (_is_plain(old) and _is_plain(value) and repr(old) == repr(value))):
            return
        if home is not own or target is not own:  # A replay repeats a write to a plain attribute.
            self._refuse_rebinding(name, old, value)
        if home is not target:
            home.pop(name, None)
        target[name] = value
        self._changed(moves=_is_structure(name, old, value))

    def _refuse_rebinding(self, name: str, old: object, new: object) -> None:
        if context.tracer is not None and (isinstance(old, Matrix) or isinstance(new, Matrix)):
            raise CaptureError(
                f"{type(self).__name__}.{name} cannot be bound to another Matrix inside pm.capture, since later calls "
                f"would not do it again. Make it outside and write it in place, self.{name}.copy_(new), or return it."
            )

    def _changed(self, moves: bool = True) -> None:
        """Invalidate the recordings that used this module. With `moves`, also the module paths that traces have
        cached."""
        vars(self)["_revision"] = vars(self).get("_revision", 0) + 1
        guards.changed()
        if moves:
            forget_models()

    def _register(self, table: str, name: str, value: Any) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(
                f"{type(self).__name__}: a name must be a string with no dot in it, not {arguments.shown(name)}"
            )
        if name not in vars(self).get(table, ()) and hasattr(self, name):
            raise ValueError(f"{type(self).__name__} already has an attribute {name!r}. Choose another name.")
        self._put(table, name, value)

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        self._register("_parameters", name, parameter)

    def register_buffer(self, name: str, buffer: Matrix | None, persistent: bool = True) -> None:
        """A Matrix that is not learnt, but follows `astype` and, if persistent, is part of the state."""
        self._register("_buffers", name, buffer)
        (self._unsaved.discard if persistent else self._unsaved.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register("_modules", name, module)

    # What is inside

    def named_children(self) -> Iterator[tuple[str, Module]]:
        self._watch()
        return _once(iter(self._modules.items()))

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """A module that is held twice comes twice. Each prefix is empty or ends with a dot."""
        self._watch()
        yield prefix, self
        for name, module in self._modules.items():
            if module is not None:
                yield from module._walk(f"{prefix}{name}.")

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, each once."""
        return _once((path[:-1], module) for path, module in self._walk(prefix and f"{prefix}."))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _members(self, table: str, prefix: str, recurse: bool) -> Iterator[tuple[str, Any]]:
        self._watch()
        prefix = prefix and f"{prefix}."
        modules = self._walk(prefix) if recurse else [(prefix, self)]
        return _once((path + name, x) for path, module in modules for name, x in vars(module)[table].items())

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return self._members("_parameters", prefix, recurse)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (x for _, x in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Matrix]]:
        return self._members("_buffers", prefix, recurse)

    def buffers(self, recurse: bool = True) -> Iterator[Matrix]:
        return (x for _, x in self.named_buffers(recurse=recurse))

    def apply(self: Self, function: Callable[[Module], object]) -> Self:
        """Call the function on every module, children first."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    # State

    def state_dict(self) -> dict[str, Matrix]:
        """Parameters and persistent buffers by their paths. They share the module's memory."""
        return {
            path + name: x.detach()
            for path, module in self._walk()
            for name, x in (*module._parameters.items(), *module._buffers.items())
            if x is not None and name not in module._unsaved
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy Matrices or host arrays into the module's memory, in its dtypes. After an error nothing has changed."""
        refuse_in_capture("load_state_dict")
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict: expected a mapping from names to values, not {type(state_dict).__name__}. "
                "Read a file with pm.load_weights(path)."
            )
        own = self.state_dict()
        # Many published weights are older than batch norm's count.
        missing = [name for name in own if name not in state_dict and not name.endswith("num_batches_tracked")]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            faults = {"lacks": missing, "has the unknown": unexpected}
            said = "; and ".join(
                f"{fault} {listed(list(map(repr, names)))}" for fault, names in faults.items() if names
            )
            raise ValueError(f"load_state_dict: the state {said}. Nothing was loaded; strict=False loads the rest.")
        copy_all({name: x for name, x in own.items() if name in state_dict}, state_dict)
        return IncompatibleKeys(missing, unexpected)

    @property
    def training(self) -> bool:
        if recordings:
            self._watch()
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._watch()
        if self._training != mode:
            vars(self)["_training"] = bool(mode)
            guards.changed()

    def train(self: Self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be True or False, not {arguments.shown(mode)}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: Self) -> Self:
        return self.train(False)

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_grads(self.parameters(), set_to_none)

    def _stored_dtype(self, dtype: DType) -> DType:
        """The dtype that this module's own Matrices have in a model of the given dtype."""
        return dtype

    def astype(self: Self, dtype: DTypeLike) -> Self:
        """Convert the float parameters and buffers, which stay the same objects. Batch norm keeps float32."""
        wanted = arguments.as_dtype("astype", dtype)
        if wanted.kind != "f":
            raise TypeError(f"astype: a module's dtype must be a float dtype, not {wanted}")
        refuse_in_capture("Converting a module")
        converted = [
            (x, x.detach().astype(module._stored_dtype(wanted)))
            for module in self.modules()
            for own in (*module._parameters.values(), *module._buffers.values())
            if own is not None and own.dtype.kind == "f"
            for x in (own, own._grad)
            if x is not None
        ]
        for x, new in converted:
            x._view, x._base = new._view, None
        guards.changed()
        return self

    def half(self: Self) -> Self:
        return self.astype("float16")

    def float(self: Self) -> Self:
        return self.astype("float32")

    def double(self: Self) -> Self:
        return self.astype("float64")

    def extra_repr(self) -> str:
        """What `repr` shows of the module's settings."""
        return ""

    def __repr__(self) -> str:
        extra = self.extra_repr()
        lines = [*extra.splitlines(), *(f"({name}): {module!r}" for name, module in self._modules.items())]
        inside = "\n" + textwrap.indent("\n".join(lines), "  ") + "\n" if self._modules or len(lines) > 1 else extra
        return f"{type(self).__name__}({inside})"

    def __dir__(self) -> list[str]:
        names = (name for table in _TABLES for name in vars(self).get(table, ()) if name.isidentifier())
        return sorted({*super().__dir__(), *names})


class Layer(Module):
    """One of the library's modules, whose public plain attributes are its settings."""

    def extra_repr(self) -> str:
        settings = [f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_")]
        if "bias" in self._parameters:
            settings.append(f"bias={self._parameters['bias'] is not None}")
        return ", ".join(settings)


def clear_grads(parameters: Iterator[Matrix], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.copy_(0)


def _is_structure(name: str, *values: object) -> bool:
    return name == "forward" or any(isinstance(value, Module) for value in values)


def _is_plain(value: object, depth: int = 0) -> bool:
    if isinstance(value, tuple):
        return depth < _MAX_DEPTH and all(_is_plain(item, depth + 1) for item in value)
    return isinstance(value, int | float | str)


def _once(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    for name, value in named:
        if value is not None and id(value) not in seen:
            seen.add(id(value))
            yield name, value
