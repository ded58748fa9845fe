"""Arithmetic, logic and activations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.engine.ir.spec import BOOL, FLOAT32, DType
from pumice.ml.composites.reductions import root
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import activations, arithmetic, creation, logic, near_zero, noise, parts, trigonometry
from pumice.ml.ops.logic import where
from pumice.ml.torch.table import implements

for _module, _names in (
    (arithmetic, "neg exp log sqrt rsqrt sin cos erf maximum minimum remainder floor_divide"),
    (trigonometry, "tan sinh cosh asinh acosh atanh asin acos atan"),
    (near_zero, "log1p expm1"),
    (logic, "eq ne lt le gt ge isnan isinf bitwise_and bitwise_or bitwise_xor bitwise_not"),
    (activations, "relu relu6 leaky_relu prelu sigmoid tanh softplus silu gelu hardsigmoid hardswish"),
):
    for _name in _names.split():
        implements(f"{_name} prims.{_name}")(getattr(_module, _name))

implements("max.other")(arithmetic.maximum)
implements("min.other")(arithmetic.minimum)
implements("fmax")(lambda a, b: where((a >= b) | (b != b), a, b))
implements("fmin")(lambda a, b: where((a <= b) | (b != b), a, b))
implements("__and__ __iand__")(logic.bitwise_and)
implements("__or__ __ior__")(logic.bitwise_or)
implements("__xor__ __ixor__")(logic.bitwise_xor)
implements("abs prims.abs")(lambda x: x if x.dtype == BOOL else abs(x))
implements("sign sgn prims.sign")(lambda x: x if x.dtype == BOOL else arithmetic.sign(x))
implements("reciprocal prims.reciprocal")(lambda x: 1 / x)
implements("square")(lambda x: x * x)
implements("log2 prims.log2")(lambda x: arithmetic.log(x) / math.log(2))
implements("log10 prims.log10")(lambda x: arithmetic.log(x) / math.log(10))
implements("exp2 prims.exp2")(lambda x: 2.0**x)
implements("isfinite prims.isfinite")(lambda x: ~(logic.isnan(x) | logic.isinf(x)))
implements("logical_not")(lambda x: ~truth(x))
implements("logical_and")(lambda a, b: truth(a) & truth(b))
implements("logical_or")(lambda a, b: truth(a) | truth(b))
implements("logical_xor")(lambda a, b: truth(a) ^ truth(b))
implements("__lshift__ bitwise_left_shift")(lambda a, b: a * 2**b)
implements("__rshift__ bitwise_right_shift")(lambda a, b: a // 2**b)
implements("mish")(lambda x: x * activations.tanh(activations.softplus(x)))
implements("log_sigmoid")(lambda x: -activations.softplus(-x))
implements("mul prims.mul")(lambda a, b: _operand(a, b) * b)
implements("prims.fma")(lambda a, b, c: a * b + c)
implements("pow prims.pow")(arithmetic.pow)


def truth(x: Matrix) -> Matrix:
    return x if x.dtype == BOOL else x != 0


def as_floats(x: Matrix) -> Matrix:
    return x if x.dtype.kind == "f" else x.astype(FLOAT32)


def _operand(a: Any, b: Any) -> Any:
    """The first of two operands, as a Matrix if both are numbers."""
    return a if isinstance(a, Matrix) or isinstance(b, Matrix) else creation.full((), a)


@implements("add prims.add")
def add(a: Any, b: Any, alpha: Any = 1) -> Matrix:
    return arithmetic.add(_operand(a, b), b if alpha == 1 else b * alpha)


@implements("sub prims.sub")
def sub(a: Any, b: Any, alpha: Any = 1) -> Matrix:
    return arithmetic.sub(_operand(a, b), b if alpha == 1 else b * alpha)


implements("rsub")(lambda a, b, alpha=1: sub(b, a, alpha))


def _rounds(function: Callable[[Matrix], Matrix]) -> Callable[[Matrix], Matrix]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


implements("floor prims.floor")(_rounds(arithmetic.floor))
implements("ceil prims.ceil")(_rounds(arithmetic.ceil))
implements("round.default prims.round")(_rounds(arithmetic.round))


@implements("trunc prims.trunc")
def trunc(x: Matrix) -> Matrix:
    return where(x < 0, arithmetic.ceil(x), arithmetic.floor(x)) if x.dtype.kind == "f" else x


@implements("div")
def div(a: Any, b: Any, *, rounding_mode: str | None = None, dtype: DType) -> Matrix:
    a = _operand(a, b)
    if rounding_mode is None:
        return arithmetic.div(a, b)
    if rounding_mode == "floor":
        return arithmetic.floor_divide(a, b)
    return trunc(a / b) if dtype.kind == "f" else arithmetic.floor_divide(a - fmod(a, b), b)


implements("prims.div")(
    lambda a, b, *, dtype: div(a, b, rounding_mode=None if dtype.kind == "f" else "trunc", dtype=dtype)
)


@implements("fmod prims.fmod")
def fmod(a: Matrix, b: Any) -> Matrix:
    size = where(a < 0, -a, a) % abs(b)
    return where(a < 0, -size, size)


@implements("signbit prims.signbit")
def signbit(x: Matrix) -> Matrix:
    return (x < 0) | (1 / x.detach() < 0)


@implements("atan2 prims.atan2")
def atan2(y: Matrix, x: Matrix) -> Matrix:
    """The smaller coordinate is divided by the larger, so that the quotient and its gradient stay finite."""
    y, x = (one.astype(FLOAT32) if one.dtype == BOOL else one for one in (y, x))
    is_diagonal = (abs(y) == math.inf) & (abs(x) == math.inf)
    y, x = (where(is_diagonal, arithmetic.sign(one.detach()), one) for one in (y, x))
    is_steep = abs(y) > abs(x)
    larger = where(is_steep, y, x)
    angle = trigonometry.atan(where(is_steep, x, y) / where(larger == 0, 1, larger))
    half_turn = (1 - 2 * signbit(y).astype(angle.dtype)) * math.pi
    return where(is_steep, half_turn / 2 - angle, where(signbit(x), angle + half_turn, angle))


@implements("clamp clip")
def clamp(x: Matrix, low: Any = None, high: Any = None) -> Matrix:
    if not isinstance(low, Matrix) and not isinstance(high, Matrix):
        return arithmetic.clamp(x, low, high)
    x = x if low is None else where((x < low) | (low != low), low, x)
    return x if high is None else where((x > high) | (high != high), high, x)


implements("clamp_min")(lambda x, low: clamp(x, low))
implements("clamp_max")(lambda x, high: clamp(x, None, high))


@implements("hardtanh")
def hardtanh(x: Matrix, low: float, high: float) -> Matrix:
    """Unlike clamp, it has no gradient at the limits themselves."""
    if (low, high) == (0, 6) and x.dtype.kind == "f":
        return activations.relu6(x)
    limited = arithmetic.clamp(x.detach(), low, high)
    return where((x > low) & (x < high), x, limited) if x.requires_grad else limited


@implements("elu")
def elu(x: Matrix, alpha: float, scale: float, input_scale: float) -> Matrix:
    y = activations.elu(x if input_scale == 1 else where(x > 0, x, x * input_scale), alpha)
    return y if scale == 1 else y * scale


implements("celu")(lambda x, alpha: elu(x, alpha, 1, 1 / alpha))


@implements("where.self where.ScalarSelf where.ScalarOther where.Scalar prims.where")
def choose(condition: Matrix, a: Any, b: Any, *, dtype: DType) -> Matrix:
    if not isinstance(a, Matrix) and not isinstance(b, Matrix):
        a = creation.full((), a, dtype)
    return where(truth(condition), a, b)


@implements("masked_fill")
def masked_fill(x: Matrix, mask: Matrix, value: Any) -> Matrix:
    return where(mask, value.astype(x.dtype) if isinstance(value, Matrix) else value, x)


@implements("glu")
def glu(x: Matrix, axis: int) -> Matrix:
    values, gates = parts.split(x, [x.shape[axis] // 2] * 2, axis)
    return values * activations.sigmoid(gates)


implements("dropout")(lambda x, p, train: noise.dropout(x, p, train))


@implements("feature_dropout")
def feature_dropout(x: Matrix, p: float, train: bool) -> Matrix:
    if not train:
        return x
    return x * noise.dropout(creation.ones((*x.shape[:2], *[1] * (x.ndim - 2)), x.dtype), p)


implements("rand.default")(lambda shape, *, dtype: noise.rand(shape, dtype))
implements("randn.default")(lambda shape, *, dtype: noise.randn(shape, dtype))
implements("rand_like")(lambda x, *, dtype: noise.rand(x.shape, dtype))
implements("randn_like")(lambda x, *, dtype: noise.randn(x.shape, dtype))
implements("uniform")(lambda x, low, high: noise.rand(x.shape, x.dtype) * (high - low) + low)
implements("normal_functional normal_")(lambda x, mean, std: noise.randn(x.shape, x.dtype) * std + mean)
implements("bernoulli bernoulli_")(lambda x, p=None: noise.rand(x.shape) < (x if p is None else p))
implements("randint.low")(lambda low, high, shape: arithmetic.floor(noise.rand(shape) * (high - low)) + low)
implements("randint.default")(lambda high, shape: arithmetic.floor(noise.rand(shape) * high))
implements("randint_like.low_dtype")(lambda x, low, high: arithmetic.floor(noise.rand(x.shape) * (high - low)) + low)
implements("randint_like.default")(lambda x, high: arithmetic.floor(noise.rand(x.shape) * high))
implements("prims.normal")(lambda shape, *, mean, std, dtype: noise.randn(shape, dtype) * std + mean)
implements("prims.uniform")(lambda shape, *, low, high, stride, dtype: noise.rand(shape, dtype) * (high - low) + low)
implements("angle")(lambda x: where(x != x, x.detach(), (x < 0) * math.pi))


@implements("hypot")
def hypot(a: Matrix, b: Matrix) -> Matrix:
    """Both are divided by the larger, so that their squares stay in range."""
    larger = arithmetic.maximum(abs(a), abs(b)).detach()
    scale = arithmetic.clamp(larger, tiny := float(np.finfo(larger.dtype).tiny), 1 / tiny)
    a, b = a / scale, b / scale
    return root(a * a + b * b) * scale


@implements("rrelu")
def random_relu(x: Matrix, low: float, high: float, train: bool, generator: None) -> Matrix:
    return where(x > 0, x, x * (noise.rand(x.shape, x.dtype) * (high - low) + low if train else (low + high) / 2))


def _cosine_window(length: int, is_periodic: bool, weights: tuple[float, ...], dtype: DType) -> Matrix:
    if length <= 1:
        return creation.ones(length, dtype)
    angles = parts.arange(length, dtype=dtype) * (2 * math.pi / (length if is_periodic else length - 1))
    return sum((weight * arithmetic.cos(angles * k) for k, weight in enumerate(weights)), creation.zeros((), dtype))


implements("hann_window")(lambda n, periodic=True, *, dtype: _cosine_window(n, periodic, (0.5, -0.5), dtype))
implements("blackman_window")(lambda n, periodic=True, *, dtype: _cosine_window(n, periodic, (0.42, -0.5, 0.08), dtype))
implements("hamming_window")(
    lambda n, periodic=True, alpha=0.54, beta=0.46, *, dtype: _cosine_window(n, periodic, (alpha, -beta), dtype)
)
implements("equal")(lambda a, b: a.shape == b.shape and not (a != b).sum().item())


@implements("allclose")
def all_close(a: Matrix, b: Matrix, relative: float, absolute: float, equal_nan: bool) -> bool:
    is_close = (a == b) | ((abs(a - b) <= absolute + relative * abs(b)) & ~logic.isinf(b))
    return not (~(is_close | ((a != a) & (b != b) & equal_nan))).sum().item()
