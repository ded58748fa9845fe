"""The base class of the optimizers: groups, state on the device, master weights, and saving."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pumice.engine.ir.spec import FLOAT16, sum_dtype
from pumice.ml.core import arguments, guards
from pumice.ml.core.arguments import real
from pumice.ml.core.autograd import no_grad
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.nn.loading import copy_all
from pumice.ml.nn.module import clear_grads
from pumice.ml.nn.unscaled import unrounded
from pumice.ml.operator import apply_all
from pumice.ml.ops.creation import filled
from pumice.ml.optim.group import Group
from pumice.ml.optim.update import Update

Parameters = Iterable[Matrix] | Iterable[Mapping[str, Any]]
# These settings of PyTorch's change the result and are not implemented, so they are refused unless they are off.
_UNSUPPORTED = ("amsgrad", "maximize")


class Optimizer:
    """`params` are Matrices, or dicts that hold some under "params" beside settings of their own.

    A float16 parameter gets float32 master weights here, and is rounded from them after each step.
    """

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.state: dict[Matrix, dict[str, Matrix]] = {}
        self._groups: tuple[Group, ...] = ()
        self._revision = 0
        if isinstance(params, Matrix) or not isinstance(params, Iterable):
            raise TypeError(
                f"{self._name}: params must be Matrices in a list, such as model.parameters(), "
                f"not a {type(params).__name__}"
            )
        given = self._listed(params)
        for group in given if given and all(isinstance(one, Mapping) for one in given) else [{"params": given}]:
            self.add_param_group(group)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _listed(self, params: Iterable[Any]) -> list[Any]:
        if inspect.isgenerator(params) and inspect.getgeneratorstate(params) == inspect.GEN_CLOSED:
            raise ValueError(f"{self._name}: params is empty. A generator such as model.parameters() runs only once.")
        return list(params)

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Check the settings, and return them as plain Python values."""
        raise NotImplementedError

    def _buffers(self, settings: dict[str, Any]) -> tuple[str, ...]:
        """The names of the Matrices that each parameter keeps."""
        raise NotImplementedError

    def _update(self, settings: dict[str, Any], mastered: bool, scaled: bool) -> Update:
        raise NotImplementedError

    @property
    def param_groups(self) -> tuple[Group, ...]:
        if (capture := current_tracer()) is not None:
            capture.guards.add(self, "_revision")
        return self._groups

    @property
    def lr(self) -> Any:
        """The first group's learning rate; inside a capture, a Matrix. Setting it sets every group's."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, rate: float | Matrix) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "lr" and name in vars(self).get("defaults", ()):
            raise AttributeError(f"{self._name}: {name} is set for each group: opt.param_groups[0][{name!r}] = ...")
        super().__setattr__(name, value)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        refuse_in_capture("Making an optimizer or a group")
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f"{self._name}: a group must be a dict with 'params' in it, not {param_group!r}")
        settings = {**self.defaults, **param_group}
        given, rate = settings.pop("params"), settings.pop("lr")
        params = [given] if isinstance(given, Matrix) else self._listed(given)
        if not params:
            raise ValueError(
                f"{self._name}: params is empty. The model has no parameters, so there is nothing to train."
            )
        arguments.matrices(self._name, **{f"params[{i}]": x for i, x in enumerate(params)})
        arguments.floats(self._name, **{f"params[{i}]": x._spec for i, x in enumerate(params)})
        seen = set(map(id, self._parameters()))
        for i, x in enumerate(params):
            if x._node is not None:
                raise ValueError(f"{self._name}: params[{i}] is the result of an operator, so it never gets a grad")
            if x.engine is not next(self._parameters(), params[0]).engine:
                raise ValueError(f"{self._name}: params belong to two engines. Make an optimizer for each.")
            if id(x) in seen:
                raise ValueError(f"{self._name}: params[{i}] is given twice, and would take two steps at a time")
            seen.add(id(x))
        group = Group(params, self._accept)
        group["lr"] = rate
        group.replace(settings)
        self._groups += (group,)
        self._revision += 1
        guards.changed()

    def _supported(self, settings: dict[str, Any]) -> dict[str, Any]:
        for key in _UNSUPPORTED:
            if settings.get(key):
                raise ValueError(f"{self._name}: {key}={settings[key]!r} is not supported. Leave it out.")
        return self._checked(settings) | {"weight_decay": real(self._name, "weight_decay", settings["weight_decay"])}

    def _accept(self, group: Group, settings: dict[str, Any]) -> dict[str, Any]:
        settings = self._supported(settings)
        for x in group.params:
            state, dtype = self.state.setdefault(x, {}), sum_dtype(x.dtype)
            if x.dtype == FLOAT16 and "master" not in state:
                state["master"] = x.detach().astype(dtype)
            for name in self._buffers(settings):
                if name not in state:
                    state[name] = filled(x._spec.like(dtype=dtype), 0, x.engine)
        return settings

    def _parameters(self) -> Iterator[Matrix]:
        return (x for group in self.param_groups for x in group.params)

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_grads(self._parameters(), set_to_none)

    def step(self) -> None:
        """Move each parameter that has a grad."""
        self._step(None)

    def _step(self, unscale: Matrix | None) -> None:
        """Step on the grads times `unscale`, or skip the step if that is zero."""
        for group in self.param_groups:
            for x, dtype in zip(group.params, group.dtypes, strict=True):
                if x.dtype != dtype:
                    raise RuntimeError(
                        f"{self._name}: a parameter was {dtype} when the optimizer was made, and is {x.dtype} now. "
                        "Convert the model first, and make the optimizer after it."
                    )
        with no_grad():
            for group in self.param_groups:
                self._step_group(group, unscale)

    def _step_group(self, group: Group, unscale: Matrix | None) -> None:
        group.watch()
        grads, names = [x.grad for x in group.params], self._buffers(group.settings)
        if names:
            # One dispatch counts the step for consecutive parameters with grads. Usually that is the whole group.
            for has_grad, run in itertools.groupby(range(len(grads)), lambda i: grads[i] is not None):
                if has_grad:
                    places = list(run)
                    group.steps[places[0] : places[-1] + 1] += 1 if unscale is None else unscale != 0
        scaling = [] if unscale is None else [unscale]
        updates = [self._update(group.settings, mastered, bool(scaling)) for mastered in (False, True)]
        for x, grad, step in zip(group.params, grads, group.counts(), strict=True):
            if grad is not None:
                state = self.state[x]
                kept = [state[name] for name in ("master", *names) if name in state]
                apply_all(updates["master" in state], [x, *kept, unrounded(grad), group.rate, step, *scaling])

    def _saved_state(self) -> dict[int, dict[str, Matrix]]:
        pairs = (pair for group in self.param_groups for pair in zip(group.params, group.counts(), strict=True))
        return {i: {"step": step, **self.state[x]} for i, (x, step) in enumerate(pairs)}

    def state_dict(self) -> dict[str, Any]:
        """The state in PyTorch's form: "state" by the parameters' numbers, and "param_groups". It shares its memory
        with the optimizer."""
        numbers = itertools.count()
        groups = [{**group, "params": [next(numbers) for _ in group.params]} for group in self.param_groups]
        return {"state": self._saved_state(), "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy settings and state in, from `state_dict()` here or in PyTorch. After an error they are as before."""
        refuse_in_capture("load_state_dict")
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError(f"{self._name}: the state must be a dict with 'state' and 'param_groups' in it")
        saved = state_dict["param_groups"]
        sizes, own_sizes = ([len(group["params"]) for group in groups] for groups in (saved, self._groups))
        if sizes != own_sizes:
            raise ValueError(f"{self._name}: the state has groups of {sizes} parameters, but this has {own_sizes}")
        if missing := [key for key in self.defaults if any(key not in group for group in saved)]:
            raise ValueError(f"{self._name}: the state lacks {', '.join(missing)}; is it another kind of optimizer's?")
        rates = [real(self._name, "lr", group["lr"]) for group in saved]
        settings = [
            self._accept(group, {key: value for key, value in one.items() if key not in ("params", "lr")})
            for group, one in zip(self._groups, saved, strict=True)
        ]
        targets, values = {}, {}
        numbers = (number for group in saved for number in group["params"])
        for number, x, own in zip(numbers, self._parameters(), self._saved_state().values(), strict=True):
            # PyTorch keeps nothing before a parameter's first step, and no count for SGD.
            state = {key: value for key, value in state_dict["state"].get(number, {}).items() if value is not None}
            blank = {"step": int(bool(state)), "master": x.detach()}
            for key, target in own.items():
                name = f"{key} of parameter {number}"
                targets[name], values[name] = target, state.get(key, blank.get(key, np.broadcast_to(0, x.shape)))
        copy_all(targets, values)
        for group, own_settings, rate in zip(self._groups, settings, rates, strict=True):
            group.replace(own_settings)
            group["lr"] = rate

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(map(repr, self._groups))})"
