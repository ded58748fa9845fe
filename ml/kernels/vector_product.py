"""Lowers the products of one row to shaders/matmul/vector_product.comp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pumice.engine.ir.spec import FLOAT16, FLOAT64, ceil_divide, round_up
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels import mapping, quantized
from pumice.ml.kernels.attention import Parts
from pumice.ml.kernels.formula import Epilogue
from pumice.ml.kernels.tiles import is_like_nvidia

RUN = 8  # values that one load moves. The depth and half a rotary head are multiples of it.
MOST_PRODUCTS = 3  # in one dispatch
MOST_JOINED = 8  # parts of attention
_MOST_THREADS = 256
_LONGEST_PREPARED = 8192  # An invocation holds its share of the row in registers.


class Side(NamedTuple):
    weight: Sequence[View]  # [columns, depth] of floats, or as quantized.Weights
    bias: View | None


class Product(NamedTuple):
    sides: Sequence[Side]
    y: View  # contiguous
    is_rotary: bool = False


class Problem(NamedTuple):
    """Several products have no gate, and their weights differ only in their columns."""

    x: View | Parts
    products: Sequence[Product]
    norm: int = 0  # 1 for RMS norm, 2 for layer norm
    eps: float = 0.0
    affine: Sequence[View] = ()
    gate: str = ""  # GLSL in `v`, if there are two sides
    angles: Sequence[View] = ()  # [2, half a head]. Then the columns of every product are whole heads.


class Tiling(NamedTuple):
    threads: int
    parts: int  # invocations that share out the depth
    own_columns: int

    @property
    def columns(self) -> int:
        return self.threads // self.parts * self.own_columns

    def __str__(self) -> str:
        return f"{self.threads // self.parts}x{self.parts}x{self.own_columns}"


def can_prepare(device: Device, depth: int, itemsize: int) -> bool:
    """Whether a workgroup has room to compute the row, from a norm or from attention's parts."""
    threads = min(_MOST_THREADS, device.limits.invocations)
    needed = (round_up(depth, 4 * threads) + 8 * threads) * itemsize
    return depth <= _LONGEST_PREPARED and needed <= device.limits.shared_memory


def _lies_along_depth(weight: Sequence[View]) -> bool:
    """Otherwise it is read in runs of columns."""
    return len(weight) > 1 or weight[0].strides[0] != 1 or weight[0].shape[0] % RUN != 0


def suits_alone(weight: Sequence[View], depth: int) -> bool:
    """Whether this kernel is as quick as the general one for a product that has no other work to take in."""
    is_small = weight[0].shape[0] * max(depth, _MOST_THREADS) <= 1 << 22
    return depth <= _LONGEST_PREPARED and (is_small or (depth >= 512 and _lies_along_depth(weight)))


def _most_loads(device: Device) -> int:
    """How many loads of weights an invocation may have in flight."""
    return 12 if is_like_nvidia(device) else 4


def _tilings(device: Device, columns: int, depth: int, along_depth: bool) -> list[Tiling]:
    """The first is the widest tile that still gives each compute unit a workgroup, or else the narrowest."""
    threads = _MOST_THREADS if device.limits.invocations >= _MOST_THREADS else 128
    if along_depth:
        parts = 32 if depth <= 1024 else 64 if depth <= 2048 else 128
        found = [Tiling(threads, min(2 * parts, threads), 1), *(Tiling(threads, parts, own) for own in (1, 2, 4))]
    else:
        found = [Tiling(threads, threads // slots, RUN) for slots in (1, 2, 4)]
    found = list(dict.fromkeys(found))
    best = next((one for one in reversed(found) if columns >= device.units * one.columns), found[0])
    return [best, *(one for one in found if one != best)]


def _aligned(on: Lowering, x: View, axis: int = -1, run: int = RUN) -> View:
    """Return x, or a copy if its values along the axis are not contiguous and aligned, or a stride is negative."""
    is_aligned = x.spec.is_aligned(run, axis) or x.spec.size == 1
    if not (is_aligned and all(stride >= 0 for stride in x.strides)):
        order = sorted(range(x.spec.rank), key=lambda other: other == axis % x.spec.rank)
        return mapping.dense_copy(on, x, order)
    return x


def multiply(on: Lowering, problem: Problem, epilogue: Epilogue) -> None:
    """Lower one to three products of the same row. With more than one, the epilogue must be empty."""
    x, products = problem.x, problem.products
    weights = [side for product in products for side in product.sides]
    along_depth = any(_lies_along_depth(side.weight) for side in weights)
    push: dict[str, Any] = dict.fromkeys(("blocks", "block_shift", "cosines_pitch", "sines_pitch", "joined"), 0)
    defines: dict[str, Any] = {"NORM": problem.norm, "ALONG_DEPTH": along_depth, "WEIGHTS": len(weights)}
    if isinstance(x, Parts):
        reads, depth, push["joined"] = {"x": x.results, "statistics": x.statistics}, x.results.strides[0], x.used
        defines |= {"HEAD": x.results.shape[-1], "MOST_JOINED": MOST_JOINED, **x.defines}
    else:
        vectors = zip(("x", "gamma", "beta"), (x, *problem.affine), strict=False)
        reads, depth = {name: _aligned(on, view) for name, view in vectors}, x.spec.size
    for name, view in zip(("cosines", "sines"), problem.angles, strict=False):
        reads[name] = view = _aligned(on, view, run=1)
        push[f"{name}_pitch"], defines["HALF_HEAD"] = view.strides[0], view.shape[1]
        defines["ROTARY"] = sum(product.is_rotary << i for i, product in enumerate(products))
    pitches = [0] * MOST_PRODUCTS
    for i, (weight, bias) in enumerate(weights):
        if len(weight) > 1:
            tensors, more, numbers = quantized.bound(on, quantized.Weights(*weight))
            defines, push = defines | more, push | numbers
        else:
            tensors = {"w": _aligned(on, weight[0], along_depth)}
            pitches[i] = tensors["w"].strides[not along_depth]
        tensors |= {} if bias is None else {"offsets": _aligned(on, bias, run=1)}
        reads |= {f"{name}{i}": view for name, view in tensors.items()}
    defines |= {f"{name}_HALVES": view.dtype == FLOAT16 for name, view in reads.items() if view.dtype.kind == "f"}

    writes = {f"y{i or ''}": product.y for i, product in enumerate(products)}
    columns = [y.spec.size // (2 if problem.angles else 1) for y in writes.values()]
    sides, store = 2 if problem.angles or problem.gate else 1, epilogue.generate(products[0].y.spec, -1)
    key = sum(columns), depth, sides, along_depth, defines.get("BITS", 8 * weights[0].weight[0].dtype.itemsize)
    tiling = on.choose("vector_product", key, _tilings(on.device, sum(columns), depth, along_depth))
    turns = ceil_divide(depth, tiling.parts * (RUN if along_depth else 1))
    loads = sides * (tiling.own_columns if along_depth else 1)  # in a turn
    rounds = ceil_divide(turns, max(_most_loads(on.device) // loads, 1))
    defines |= {"THREADS": tiling.threads, "PARTS": tiling.parts, "TN": tiling.own_columns, "SIDES": sides}
    defines |= {"DEPTH": depth, "PRODUCTS": len(products), "ROUNDS": rounds, "AT_ONCE": ceil_divide(turns, rounds)}
    defines["EARLY"] = turns * loads <= _most_loads(on.device) // 2  # The weights then wait in registers.
    subgroup, is_wide = on.device.subgroup, any(view.dtype == FLOAT64 for view in (*reads.values(), *writes.values()))
    exchanging = tiling.own_columns if along_depth else tiling.columns
    can_shuffle = (
        "subgroup_operations" in on.device.features and not is_wide and exchanging <= subgroup <= tiling.threads
    )
    on.dispatch(
        "vector_product",
        reads=reads | store.reads,
        writes=writes,
        push={**push, "columns": (*columns, 0, 0)[:MOST_PRODUCTS], "pitches": tuple(pitches), "eps": problem.eps},
        groups=sum(ceil_divide(n, tiling.columns) for n in columns),
        defines=defines | ({"SUBGROUP": subgroup} if can_shuffle else {}),
        generated=store.generated + (f"#define GATE(v) {problem.gate}\n" if problem.gate else ""),
        subgroup=subgroup if can_shuffle else 0,
    )
