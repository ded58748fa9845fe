"""Random numbers and dropout. The generator's state is on the device, so a captured call draws new numbers."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.dtypes import info, named
from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.spec import BOOL, FLOAT64, INT64, Array, Shape, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.kernels.formula import Formula, Value
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.creation import chosen_engine
from pumice.ml.ops.writes import update
from pumice.ml.pointwise import Pointwise
from pumice.ml.samples import BadSample, Sample, draw, image

Distribution = Literal["uniform", "normal", "mask"]  # a mask is bools that are false with probability p


class _Generators:
    """The default generators. Each engine keeps two int64: the seed, and the number of draws since it was set."""

    seed = int.from_bytes(os.urandom(8), "little")
    engines: ClassVar[weakref.WeakSet[Engine]] = weakref.WeakSet()
    lock = threading.RLock()

    @classmethod
    def start(cls) -> Array:
        return np.array([cls.seed, 0], np.uint64).view(np.int64)

    @classmethod
    def draw(cls, engine: Engine, noise: Noise) -> Matrix:
        with cls.lock:
            if "random" not in engine.state:
                engine.state["random"] = engine.upload(cls.start())
                cls.engines.add(engine)
            return _advance(engine.state["random"], noise)


class Generator:
    """A separate sequence of random draws, which `manual_seed` does not touch."""

    def __init__(self, seed: float) -> None:
        self._start = np.array([np.float64(seed).view(np.int64), 0])
        self._state: View | None = None  # uploaded at the first draw

    def __getstate__(self) -> dict[str, object]:
        return {"_start": self._start if self._state is None else Matrix(self._state).numpy(), "_state": None}

    def draw(self, engine: Engine, noise: Noise) -> Matrix:
        with _Generators.lock:
            if self._state is None:
                self._state = engine.upload(self._start)
            return _advance(self._state, noise)


def _advance(view: View, noise: Noise) -> Matrix:
    numbers = apply(noise, Matrix(view))
    increment(Matrix(View(view.storage, _COUNT, view.base)))
    return numbers


def increment(count: Matrix) -> Matrix:
    apply_all(_INCREMENT, [count])
    return count


class Increment(Pointwise, name="increment"):
    """Counts a draw, in place."""

    writes = (0,)

    def infer(self, count: Spec) -> tuple[()]:
        if count.dtype != INT64:
            raise TypeError(f"increment: count must be int64, not {count.dtype}")
        return ()

    def reference(self, count: Array) -> Array:
        return count + 1

    def formula(self, f: Formula, count: Value) -> str:
        return f"op_add({count}, uvec2(1, 0))"

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(increment, draw(dtype="int64", values=(2**32 - 1,)))


_INCREMENT, _COUNT = Increment(), Spec((), (), INT64, 1)


def draw_from(generator: Generator | None, engine: Engine, noise: Noise) -> Matrix:
    """Draw from a generator, or from the engine's if it is None."""
    return (generator or _Generators).draw(engine, noise)


def manual_seed(seed: int) -> None:
    """Start the random numbers of every engine again from this seed. All devices draw the same ones from it."""
    number = arguments.whole("manual_seed", "seed", seed)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"manual_seed: seed must fit in 64 bits, not {number}")
    if current_tracer() is not None:
        raise CaptureError("manual_seed inside pm.capture would not run on later calls. Call it outside.")
    with _Generators.lock:
        _Generators.seed = number % 2**64
        for engine in list(_Generators.engines):
            if engine.queue.failure is None:
                Matrix(engine.state["random"]).copy_(_Generators.start())


def rand(shape: int | Sequence[int], dtype: DTypeLike = "float32", *, engine: Engine | None = None) -> Matrix:
    """Uniform random numbers, from 0 up to but not including 1."""
    return _Generators.draw(chosen_engine(engine), _floats("rand", shape, dtype, "uniform"))


def randn(shape: int | Sequence[int], dtype: DTypeLike = "float32", *, engine: Engine | None = None) -> Matrix:
    """Normal random numbers, with mean 0 and variance 1."""
    return _Generators.draw(chosen_engine(engine), _floats("randn", shape, dtype, "normal"))


@arguments.remembered
def _floats(name: str, shape: int | Sequence[int], dtype: DTypeLike, distribution: Distribution) -> Noise:
    sizes = arguments.as_shape(name, "a size", shape)
    if (chosen := arguments.as_dtype(name, dtype)).kind != "f":
        raise TypeError(f"{name}: dtype must be a float dtype, not {chosen}")
    return Noise(distribution, sizes, chosen.name, tuple(range(len(sizes))))


def noise_from(state: Matrix, distribution: Distribution, shape: Shape, dtype: str, p: float = 0.0) -> Matrix:
    """The draw that a given state leads to. No generator moves."""
    return apply(Noise(distribution, shape, dtype, tuple(range(len(shape))), p), state)


def philox(counter: Sequence[Array | int], key: int) -> Array:
    """Philox 4x32-10 of four counter words, which broadcast. The words of the result lie along a new last axis."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    word, shift = np.uint64(0xFFFFFFFF), np.uint64(32)
    for turn in range(10):
        low, high = (np.uint64(k % 2**32) for k in (key + turn * 0x9E3779B9, (key >> 32) + turn * 0xBB67AE85))
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = second >> shift ^ b ^ low, second & word, first >> shift ^ d ^ high, first & word
    return np.stack([a, b, c, d], -1).astype(np.int64)


@dataclass(frozen=True)
class Noise(Operator, name="noise"):
    """Numbers that depend on the generator's state and on their place in memory alone."""

    distribution: Distribution
    shape: Shape
    dtype: str
    order: Shape
    p: float = 0.0

    def infer(self, state: Spec) -> Spec:
        arguments.one_of("noise", "distribution", self.distribution, ("uniform", "normal", "mask"))
        if state is not Spec.dense((2,), INT64):
            raise ValueError(f"noise: state must be int64[2], not {state}")
        return Spec.dense(self.shape, arguments.as_dtype("noise", self.dtype), self.order)

    @property
    def bits(self) -> int:
        """Uniform numbers have no more than the dtype holds, or one might round to 1."""
        if self.dtype == FLOAT64 or self.distribution == "uniform":
            return 1 - int(math.log2(info(named(self.dtype)).eps))
        return 24

    @property
    def threshold(self) -> int:
        return math.ceil(self.p * 2**24)

    def reference(self, state: Array) -> Array:
        size, (seed, number) = math.prod(self.shape), (int(n) % 2**64 for n in state)
        high, low = (philox([np.arange(ceil_divide(size, 4)), i, number % 2**32, number >> 32], seed) for i in (0, 1))
        values = ((high >> 8 << 29 | low >> 3) >> 53 - self.bits) / 2.0**self.bits
        if self.distribution == "normal":
            radius, angle = np.sqrt(-2 * np.log(1 - values[:, ::2])), 2 * np.pi * values[:, 1::2]
            values = np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1)
        elif self.distribution == "mask":
            values = high >> 8 >= self.threshold
        in_memory = values.reshape(-1)[:size].reshape([self.shape[axis] for axis in self.order])
        return np.asarray(in_memory.transpose([self.order.index(axis) for axis in range(len(self.order))]))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [np.asarray(8.0 if self.distribution == "normal" else 0.0)]

    def lower(self, on: Lowering, state: View, y: View) -> None:
        on.dispatch(
            "noise",
            reads={"state": state},
            writes={"y": y},
            push={"size": y.spec.size, "threshold": self.threshold},
            threads=ceil_divide(y.spec.size, 4),
            defines={self.distribution.upper(): 1, "BITS": self.bits},
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        state = draw(2, dtype="int64", low=-(2**62), high=2**62)
        for dtype in ("float32", "float16", "float64"):
            yield from (Sample(noise_from, state, kind, (7, 33), dtype) for kind in ("uniform", "normal"))
        yield Sample(noise_from, state, "mask", (7, 33), "bool", 0.3)
        yield BadSample(TypeError, "float dtype", rand, (2,), "int32")
        yield BadSample(ValueError, "must be from 0", randn, (-1,))


def dropout(x: Matrix, p: float = 0.5, training: bool = True, inplace: bool = False) -> Matrix:
    """In training, zero each element with probability p, and divide the others by 1 - p."""
    arguments.matrices("dropout", x=x)
    arguments.floats("dropout", x=x._spec)
    p = real("dropout", "p", p, 0, 1)
    if not training or not p:
        return x
    mask = _Generators.draw(x.engine, _mask(x._spec, p))
    return update("dropout", masked, x, mask, p) if inplace else masked(x, mask, p)


@arguments.remembered
def _mask(x: Spec, p: float) -> Noise:
    return Noise("mask", x.shape, BOOL.name, x.order(), p)


def masked(x: Matrix, mask: Matrix, p: float) -> Matrix:
    """Dropout with a given mask, which broadcasts to x."""
    return apply(Dropout(p), x, mask)


@dataclass(frozen=True)
class Dropout(Pointwise, name="dropout"):
    """x / (1 - p) where the mask is true, and x * 0 elsewhere."""

    p: float
    saves = (1,)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    def infer(self, x: Spec, mask: Spec) -> Spec:
        return x.like()

    def reference(self, x: Array, mask: Array) -> Array:
        return np.asarray(x * (mask * self.scale))

    def formula(self, f: Formula, x: Value, mask: Value) -> str:
        return f"op_mul({x}, {mask} * {f.constant(self.scale, x.spec.dtype)})"

    def backward(self, node: Node) -> list[Matrix]:
        return [apply(self, node.grad, node.input(1))]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(masked, image(2, 4, 3, 5), image(2, 4, 3, 5, dtype="bool"), 0.25)
        yield BadSample(ValueError, "p must be from 0 to 1", dropout, draw(3), 1.5)
        yield BadSample(TypeError, "float dtype", dropout, draw(3, dtype="int32"))
