"""Modules for the activations and dropout."""

from __future__ import annotations

from numpy.typing import DTypeLike

from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn.module import Layer
from pumice.ml.nn.parameter import Parameter
from pumice.ml.ops import activations
from pumice.ml.ops.creation import full
from pumice.ml.ops.noise import dropout
from pumice.ml.ops.softmax import log_softmax, softmax

__all__ = [
    "ELU",
    "GELU",
    "Dropout",
    "Hardsigmoid",
    "Hardswish",
    "LeakyReLU",
    "LogSoftmax",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
]


class InPlaceLayer(Layer):
    """A layer that can write its result into its input."""

    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        if inplace:
            self.inplace = True


class ReLU(InPlaceLayer):
    """See `pm.relu`."""

    def forward(self, x: Matrix) -> Matrix:
        return activations.relu(x, self.inplace)


class ReLU6(InPlaceLayer):
    """See `pm.relu6`."""

    def forward(self, x: Matrix) -> Matrix:
        return activations.relu6(x, self.inplace)


class Sigmoid(Layer):
    """See `pm.sigmoid`."""

    def forward(self, x: Matrix) -> Matrix:
        return activations.sigmoid(x)


class Tanh(Layer):
    """See `pm.tanh`."""

    def forward(self, x: Matrix) -> Matrix:
        return activations.tanh(x)


class SiLU(InPlaceLayer):
    """See `pm.silu`."""

    def forward(self, x: Matrix) -> Matrix:
        return activations.silu(x, self.inplace)


class Hardsigmoid(InPlaceLayer):
    """See `pm.hardsigmoid`."""

    def forward(self, x: Matrix) -> Matrix:
        return activations.hardsigmoid(x, self.inplace)


class Hardswish(InPlaceLayer):
    """See `pm.hardswish`."""

    def forward(self, x: Matrix) -> Matrix:
        return activations.hardswish(x, self.inplace)


class Softplus(Layer):
    """See `pm.softplus`."""

    def forward(self, x: Matrix) -> Matrix:
        return activations.softplus(x)


class LeakyReLU(InPlaceLayer):
    """See `pm.leaky_relu`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, x: Matrix) -> Matrix:
        return activations.leaky_relu(x, self.negative_slope, self.inplace)


class ELU(InPlaceLayer):
    """See `pm.elu`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, x: Matrix) -> Matrix:
        return activations.elu(x, self.alpha, self.inplace)


class GELU(Layer):
    """See `pm.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        arguments.one_of("GELU", "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, x: Matrix) -> Matrix:
        return activations.gelu(x, self.approximate)


class PReLU(Layer):
    """See `pm.prelu`."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = "float32", engine: Engine | None = None
    ) -> None:
        super().__init__()
        self.num_parameters = arguments.whole("PReLU", "num_parameters", num_parameters, 1)
        self.weight = Parameter(full(self.num_parameters, init, dtype, engine=engine))

    def forward(self, x: Matrix) -> Matrix:
        return activations.prelu(x, self.weight)


class AxisLayer(Layer):
    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = arguments.whole(type(self).__name__, "axis", axis)


class Softmax(AxisLayer):
    """See `pm.softmax`."""

    def forward(self, x: Matrix) -> Matrix:
        return softmax(x, self.axis)


class LogSoftmax(AxisLayer):
    """See `pm.log_softmax`."""

    def forward(self, x: Matrix) -> Matrix:
        return log_softmax(x, self.axis)


class Dropout(InPlaceLayer):
    """See `pm.dropout`. It does nothing in eval mode."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.p = real("Dropout", "p", p, 0, 1)

    def forward(self, x: Matrix) -> Matrix:
        return dropout(x, self.p, self.training, self.inplace)
