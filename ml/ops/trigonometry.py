"""The tangent, the hyperbolic functions and the inverse functions."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import numpy as np

from pumice.engine.ir.spec import FLOAT64
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.codegen import glsl_type
from pumice.ml.kernels.formula import Formula, Value
from pumice.ml.ops.arithmetic import rsqrt, unary_samples
from pumice.ml.pointwise import Elementwise, Saved


class Unary(Elementwise):
    domain, saves = "floats", (0,)

    def slope(self, x: Matrix) -> Matrix:
        raise NotImplementedError

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad * self.slope(saved[0])


def tan(x: Matrix) -> Matrix:
    """The tangent, of radians."""
    return Tan.call(x)


class Tan(Unary, name="tan"):
    glsl, numpy = "(op_sin({0}) / op_cos({0}))", np.tan
    samples = partial(unary_samples, tan, -1.4, 1.4)

    def slope(self, x: Matrix) -> Matrix:
        return tan(x) ** 2 + 1


def sinh(x: Matrix) -> Matrix:
    """The hyperbolic sine."""
    return Sinh.call(x)


class Sinh(Unary, name="sinh"):
    """Computed as 2 sinh(x / 2) cosh(x / 2), since exp(x) overflows before the result does."""

    glsl = "op_mul(op_expm1({0} / 2) - op_expm1(-{0} / 2), (op_exp({0} / 2) + op_exp(-{0} / 2)) / 2)"
    numpy = np.sinh
    samples = partial(unary_samples, sinh)

    def slope(self, x: Matrix) -> Matrix:
        return cosh(x)


def cosh(x: Matrix) -> Matrix:
    """The hyperbolic cosine."""
    return Cosh.call(x)


class Cosh(Unary, name="cosh"):
    glsl, numpy = "(op_mul(op_exp(abs({0}) / 2) / 2, op_exp(abs({0}) / 2)) + op_exp(-abs({0})) / 2)", np.cosh
    samples = partial(unary_samples, cosh)

    def slope(self, x: Matrix) -> Matrix:
        return sinh(x)


def asinh(x: Matrix) -> Matrix:
    """The inverse of sinh."""
    return Asinh.call(x)


class Asinh(Unary, name="asinh"):
    glsl = (
        "(({0} < 0 ? -1 : 1) * (abs({0}) > 1e9 ? op_log(abs({0})) + op_log({T}(2))"
        " : op_log1p(abs({0}) + {0} * {0} / (1 + op_sqrt(1 + {0} * {0})))))"
    )
    numpy = np.arcsinh
    samples = partial(unary_samples, asinh)

    def slope(self, x: Matrix) -> Matrix:
        return rsqrt(x * x + 1)


def acosh(x: Matrix) -> Matrix:
    """The inverse of cosh."""
    return Acosh.call(x)


class Acosh(Unary, name="acosh"):
    glsl = "({0} > 1e9 ? op_log({0}) + op_log({T}(2)) : op_log1p({0} - 1 + op_sqrt({0} - 1) * op_sqrt({0} + 1)))"
    numpy = np.arccosh
    samples = partial(unary_samples, acosh, low=1.1)

    def slope(self, x: Matrix) -> Matrix:
        return rsqrt((x - 1) * (x + 1))


def atanh(x: Matrix) -> Matrix:
    """The inverse of tanh."""
    return Atanh.call(x)


class Atanh(Unary, name="atanh"):
    glsl, numpy = "((op_log1p({0}) - op_log1p(-{0})) / 2)", np.arctanh
    samples = partial(unary_samples, atanh, -0.9, 0.9)

    def slope(self, x: Matrix) -> Matrix:
        return 1 / ((1 - x) * (1 + x))


class Angle(Unary):
    """The angle of a point. GLSL's atan may be 4,096 units off and takes no doubles, so its result is refined."""

    point: ClassVar[tuple[str, str]]  # templates for the height, and for the distance along the axis

    def formula(self, f: Formula, *inputs: Value) -> str:
        dtype = self.working_dtype([inputs[0].spec])
        kind = glsl_type(dtype)
        up, along = (f.let(side.format(f.cast(inputs[0], dtype), T=kind), dtype) for side in self.point)
        # SwiftShader's atan gives π for a height of -0, so it is given the height's magnitude.
        angle = f.let(f"{kind}(atan(abs(float({up})), float({along}))) * ({up} < 0 ? -1 : 1)", dtype)
        for _ in range(2 if dtype == FLOAT64 else 1):  # each step cubes the error
            sine, cosine = f.let(f"op_sin({angle})", dtype), f.let(f"op_cos({angle})", dtype)
            error = f"({up} * {cosine} - {along} * {sine}) / ({along} * {cosine} + {up} * {sine})"
            angle = f.let(f"{angle} + {error}", dtype)
        return angle


_OTHER_SIDE = "op_sqrt(op_mul(1 - {0}, 1 + {0}))"


def asin(x: Matrix) -> Matrix:
    """The inverse of sin."""
    return Asin.call(x)


class Asin(Angle, name="asin"):
    point, numpy = ("{0}", _OTHER_SIDE), np.arcsin
    samples = partial(unary_samples, asin, -0.95, 0.95)

    def slope(self, x: Matrix) -> Matrix:
        return rsqrt((1 - x) * (1 + x))


def acos(x: Matrix) -> Matrix:
    """The inverse of cos."""
    return Acos.call(x)


class Acos(Angle, name="acos"):
    point, numpy = (_OTHER_SIDE, "{0}"), np.arccos
    samples = partial(unary_samples, acos, -0.95, 0.95)

    def slope(self, x: Matrix) -> Matrix:
        return -rsqrt((1 - x) * (1 + x))


def atan(x: Matrix) -> Matrix:
    """The inverse of tan."""
    return Atan.call(x)


class Atan(Angle, name="atan"):
    point, numpy = ("op_min(op_max({0}, {T}(-1e18)), {T}(1e18))", "{T}(1)"), np.arctan
    samples = partial(unary_samples, atan)

    def slope(self, x: Matrix) -> Matrix:
        return 1 / (x * x + 1)
