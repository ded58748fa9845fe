"""The pieces of generated GLSL: literals, push constants, and loop nests over several strided tensors."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pumice.engine.ir.sizes import Symbolic, divides, same
from pumice.engine.ir.spec import FLOAT64, INT64, UINT32, UINT64, DType, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import PUSH_WORDS

Number = bool | int | float
_WORDS = {"double": 2, "uvec2": 2, "Divisor": 2}
_TYPES = {FLOAT64: "double", INT64: "uvec2", UINT32: "uvec2", UINT64: "ivec2"}
_REQUIRED_WORDS = 6  # kept free for what map.comp and reduce.comp read by name


def glsl_type(dtype: DType) -> str:
    """The GLSL type in which prelude.glsl computes that dtype."""
    return _TYPES.get(dtype, "float" if dtype.kind == "f" else "int")


def _raw(value: Any, kind: str) -> Any:
    if isinstance(value, Symbolic):
        return (value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF) if kind == "uvec2" else value
    if kind == "uvec2":
        return int(value) & 0xFFFFFFFF, int(value) >> 32 & 0xFFFFFFFF
    if kind == "float":
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    return float(value) if kind == "double" else int(value)


def literal(value: Number, kind: str) -> str:
    """GLSL for a number. Floats are written as their bits, which keeps NaN, the infinities and negative zero."""
    if kind == "ivec2":
        return f"ivec2({literal(value, 'uvec2')})"
    raw = _raw(value.specialize() if isinstance(value, Symbolic) else value, kind)
    if kind == "float":
        return f"uintBitsToFloat({struct.unpack('I', struct.pack('f', raw))[0]:#x}u)"
    if kind == "double":
        return "packDouble2x32(uvec2({:#x}u, {:#x}u))".format(*struct.unpack("II", struct.pack("d", raw)))
    return "uvec2({}u, {}u)".format(*raw) if kind == "uvec2" else f"{kind}({raw & 0xFFFFFFFF}u)"


class Parameters:
    """Numbers that generated code needs. They are push constants until `words` are used up, and literals after that."""

    def __init__(self, words: int = PUSH_WORDS - _REQUIRED_WORDS, **uints: int) -> None:
        """`uints` are added first, for code that reads them as p.name."""
        self.values: dict[str, Any] = {}
        self._kinds: dict[str, str] = {}
        self._words_left = words
        for name, value in uints.items():
            self.add(name, value)

    def add(self, name: str, value: Number, kind: str = "uint") -> str:
        """Add a number, and return the GLSL expression that reads it."""
        if kind == "ivec2":
            return f"ivec2({self.add(name, value, 'uvec2')})"
        if _WORDS.get(kind, 1) > self._words_left:
            return literal(value, kind)
        self._words_left -= _WORDS.get(kind, 1)
        self.require(name, value, kind)
        return f"p.{name}"

    def require(self, name: str, value: Number, kind: str = "uint") -> None:
        self.values[name], self._kinds[name] = _raw(value, kind), kind

    def copy(self) -> "Parameters":
        other = Parameters(self._words_left)
        other.values, other._kinds = dict(self.values), dict(self._kinds)
        return other

    def declaration(self, reads: Iterable[str] = (), writes: Iterable[str] = ()) -> str:
        """GLSL that declares the push constants, and the accessors of the tensors with these names."""
        widest_first = sorted(self._kinds.items(), key=lambda item: -_WORDS.get(item[1], 1))
        fields = " ".join(f"{kind} {name};" for name, kind in widest_first)
        tensors = [*(f"INPUT({name})" for name in reads), *(f"OUTPUT({name})" for name in writes)]
        return "\n".join([f"layout(push_constant) uniform Push {{ HEADER; {fields} }} p;", *tensors])


@dataclass
class Walk:
    """A loop nest over several tensors, with neighbouring axes merged wherever all of them allow it."""

    name: str
    sizes: list[int] = field(default_factory=list)  # fastest first
    strides: dict[str, list[int]] = field(default_factory=dict)
    lanes: int = 1  # how many elements of the fastest axis make one run, which is moved together

    @staticmethod
    def over(name: str, shape: Shape, axes: Sequence[int], strides: Mapping[str, Sequence[int]]) -> "Walk":
        """Build the loop nest over `axes` of `shape`, which are given slowest first."""
        walk = Walk(name, [], {tensor: [] for tensor in strides})
        for axis in reversed([axis for axis in axes if shape[axis] != 1]):
            if walk.sizes and all(same(own[axis], walk.strides[t][-1] * walk.sizes[-1]) for t, own in strides.items()):
                walk.sizes[-1] *= shape[axis]
                continue
            walk.sizes.append(shape[axis])
            for tensor, own in strides.items():
                walk.strides[tensor].append(own[axis])
        if not walk.sizes:
            walk.sizes, walk.strides = [1], {tensor: [0] for tensor in strides}
        return walk

    def use_lanes(self) -> None:
        self.lanes = 4 if divides(4, self.sizes[0]) else 1

    @property
    def runs(self) -> int:
        return math.prod(self.sizes) // self.lanes

    def code(self, parameters: Parameters) -> tuple[str, dict[str, str], dict[str, str]]:
        """Generate GLSL that locates the run whose number is in the variable `name`.

        Returns the statements, each tensor's offset, and each tensor's step from one lane to the next.
        """
        name, last = self.name, len(self.sizes) - 1
        dense = [math.prod(self.sizes[:i]) for i in range(last + 1)]
        known = {tuple(dense): (f"{name} * {self.lanes}u", "1u"), (0,) * (last + 1): ("0u", "0u")}
        lines, used = [], any(tuple(own) not in known for own in self.strides.values())
        if used:
            lines.append(f"uint {name}{last} = {name};")
            for i, size in enumerate(self.sizes[:last]):
                size = max(size // (self.lanes if i == 0 else 1), 1)
                divisor = parameters.add(f"{name}_size{i}", size, "Divisor")
                if divisor.startswith("p."):
                    lines.append(f"uint {name}{i} = peel({name}{last}, {divisor});")
                else:
                    lines.append(f"uint {name}{i} = {name}{last} % {size}u; {name}{last} /= {size}u;")
        offsets, steps = {}, {}
        for tensor, own in self.strides.items():
            if tuple(own) not in known:
                factors = [
                    f"{s}u" if s in (0, 1) else parameters.add(f"{tensor}_{name}{i}", s % 2**32)
                    for i, s in enumerate(own)
                ]
                terms = [f"{name}{i} * {factor}" for i, factor in enumerate(factors)]
                known[tuple(own)] = " + ".join([f"{terms[0]} * {self.lanes}u", *terms[1:]]), factors[0]
            offsets[tensor], steps[tensor] = known[tuple(own)]
        return " ".join(lines), offsets, steps


def access(view: View, name: str, walk: Walk, *others: Walk) -> str:
    """The suffix of the macros in lanes.glsl that move a run of this tensor."""
    step, *outer = walk.strides[name]
    outer += [stride for other in others for stride in other.strides.get(name, ())]
    aligned = all(divides(4, n) for n in (*outer, view.spec.offset, view.spec.low))
    return (
        "PACKED" if walk.lanes == 4 and step == 1 and aligned and view.dtype.kind == "f" else "EACH" if step else "ONE"
    )


def origin(view: View, name: str, parameters: Parameters) -> str:
    """GLSL that adds the index of the view's first element. That is not 0 if a stride is negative, since a binding
    starts at the lowest address."""
    distance = view.spec.offset - view.spec.low
    return f" + {parameters.add(f'{name}_origin', distance)}" if distance else ""


def longest_run(spec: Spec, axis: int, dividing: int = 8) -> int:
    """How many elements along the axis one access can move."""
    fitting = (n for n in (8, 4, 2) if spec.dtype != FLOAT64 and n * spec.dtype.itemsize <= 16 and dividing % n == 0)
    return next((n for n in fitting if spec.is_aligned(n, axis)), 1)
