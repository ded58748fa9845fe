"""A group of parameters with its settings. The learning rate is on the device; the others are in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np

from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.spec import sum_dtype
from pumice.ml.core import guards
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.ops.creation import zeros


class Group(MutableMapping[str, Any]):
    """One of an optimizer's `param_groups`. The callback `accept` checks settings, and makes the state they need."""

    def __init__(self, params: list[Matrix], accept: Callable[[Group, dict[str, Any]], dict[str, Any]]) -> None:
        engine = params[0].engine
        self.params = tuple(params)
        self.dtypes = [x.dtype for x in params]
        self.rate = zeros((), sum_dtype(*self.dtypes), engine=engine)
        self.steps = zeros(len(params), "int32", engine=engine)  # A parameter with no grad skips a step.
        self.settings: dict[str, Any] = {}  # Everything but "params" and "lr".
        self.revision = 0
        self._accept = accept
        self._counts: list[Matrix] = []
        # The number last written to `rate`, and its storage's version then. With it, reading the rate need not wait.
        self._given: tuple[float, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the caches: a copied `rate` has other versions, and copied `_counts` would not view `steps`."""
        return {**vars(self), "_given": None, "_counts": []}

    def counts(self) -> list[Matrix]:
        """Each parameter's element of `steps`."""
        if not self._counts:
            self._counts = list(self.steps)
        return self._counts

    def watch(self) -> None:
        """Make the function that is being captured record again whenever a setting changes."""
        if (capture := current_tracer()) is not None:
            capture.guards.add(self, "revision")

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return self.params
        if key != "lr":
            self.watch()
            return self.settings[key]
        if current_tracer() is not None:
            return self.rate
        if self._given is not None and self._given[1] == self.rate._view.storage.version:
            return self._given[0]
        return self.rate.item()

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise ValueError("a group's params cannot be replaced. Use add_param_group, or make a new optimizer.")
        if key == "lr":
            self._set_rate(value)
        else:
            refuse_in_capture(f"Setting an optimizer's {key}")
            self.replace({**self.settings, key: value})

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"a group's {key!r} cannot be deleted. Set it to another value.")

    def replace(self, settings: dict[str, Any]) -> None:
        settings = self._accept(self, settings)
        if repr(settings) != repr(self.settings):
            self.settings = settings
            self.revision += 1
            guards.changed()

    def _set_rate(self, value: float | Matrix) -> None:
        if isinstance(value, Matrix):
            if value.size != 1:
                raise ValueError(f"lr must be a number or a Matrix of one element, not one of shape {value.shape}")
            self.rate.copy_(value.detach().reshape(()))
            return
        if current_tracer() is not None:
            raise CaptureError(
                f"lr cannot be set to a number ({value!r}) inside pm.capture, since every later call would use the "
                "same one. Set it outside the captured function, or to a Matrix that the function computes."
            )
        number = real("optimizer", "lr", value)
        self.rate.copy_(np.asarray(number))  # Each new Python number would need a new plan, but an array does not.
        self._given = number, self.rate._view.storage.version

    def __iter__(self) -> Iterator[str]:
        return iter(("params", "lr", *self.settings))

    def __len__(self) -> int:
        return 2 + len(self.settings)

    def __repr__(self) -> str:
        return repr({key: f"{len(value)} Matrices" if key == "params" else value for key, value in self.items()})
