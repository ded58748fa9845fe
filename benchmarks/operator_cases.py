"""A call of every public operator, written once for Pumice and PyTorch, with operands of three sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import torch

import pumice as pm

Shape = tuple[int, ...]
Tensor = TypeVar("Tensor", torch.Tensor, pm.Matrix)

SIZES = "small", "large", "awkward"
ROWS = (32, 128), (8192, 1024), (1021, 1031)
SQUARES = (64, 64), (2048, 2048), (1021, 1031)
LOGITS = (1, 1000), (64, 131072), (7, 50257)
SIGNALS = (1, 16, 256), (32, 64, 4096), (3, 37, 4099)
IMAGES = (1, 16, 16, 16), (32, 64, 64, 64), (3, 37, 62, 66)
VOLUMES = (1, 8, 8, 8, 8), (4, 32, 32, 32, 32), (2, 19, 13, 23, 29)
HEADS = (1, 4, 32, 32), (8, 16, 1024, 64), (3, 5, 197, 40)
# Those of pm.__all__ that compute nothing on the device, or that move data to or from the host.
NOT_OPERATORS = """capture default_engine devices from_image from_torch load_model load_onnx load_weights manual_seed
    matrix nn no_grad optim save_model save_weights selftest tiled to_image trace""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Operand:
    shape: tuple
    kind: str = "normal"  # or positive, fixed (positive, with no gradient), unit, mask, index or permutation
    limit: int = 0  # of an index


@dataclass(frozen=True)
class Case:
    name: str  # its first word is the operator
    group: str
    shapes: tuple
    operands: Callable  # of the first one's shape
    call: Callable  # of the library and the operands
    is_random: bool = False


class Torch:
    """PyTorch under Pumice's names."""

    device = "cuda" if torch.cuda.is_available() else "cpu"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        found = getattr(torch.nn.functional, name, None) or getattr(torch, name)
        if name in ("arange", "full", "ones", "rand", "randn", "zeros"):
            return lambda *given: found(*given, device=self.device)
        setattr(self, name, found)
        return found

    def min_pool1d(self, x: torch.Tensor, size: int) -> torch.Tensor:
        return -self.max_pool1d(-x, size)

    def min_pool2d(self, x: torch.Tensor, size: int) -> torch.Tensor:
        return -self.max_pool2d(-x, size)

    def upsample2d(self, x: torch.Tensor, scale: int) -> torch.Tensor:
        return self.interpolate(x, None, scale)


def _like(*kinds: str) -> Callable[[Shape], list[Operand]]:
    return lambda shape: [Operand(shape, kind) for kind in kinds]


def _and(*others: Callable[[Shape], Shape | Operand]) -> Callable[[Shape], list[Operand]]:
    """After x, operands whose shapes are these functions of its own."""
    return lambda s: [Operand(s), *(one if isinstance(one := other(s), Operand) else Operand(one) for other in others)]


def _plain(
    group: str,
    shapes: tuple[Shape, ...],
    operands: Callable[[Shape], list[Operand]],
    names: str,
    *settings: object,
    label: str = "",
    is_random: bool = False,
) -> Iterator[Case]:
    """Operators that take the operands and then the settings."""
    for name in names.split():

        def call(library: ModuleType | Torch, *given: Tensor, name: str = name) -> Tensor:
            return getattr(library, name)(*given, *settings)

        yield Case(f"{name} {label}".strip(), group, shapes, operands, call, is_random)


def _pointwise() -> Iterator[Case]:
    group, x = "pointwise", _like("normal")
    names = "abs ceil cos elu erf exp floor gelu hardsigmoid hardswish isinf isnan leaky_relu neg relu relu6 round"
    yield from _plain(group, ROWS, x, f"{names} sigmoid sign silu sin softplus tanh tril triu")
    yield from _plain(group, ROWS, _like("positive"), "log rsqrt sqrt")
    yield from _plain(group, ROWS, _like("positive", "positive"), "add div maximum minimum mul pow sub")
    yield from _plain(group, ROWS, x, "clamp", -1, 1)
    yield from _plain(group, ROWS, _like("mask", "normal", "normal"), "where")
    yield from _plain(group, IMAGES, _and(lambda s: s[1:2]), "prelu")
    yield from _plain(group, ROWS, x, "dropout", is_random=True)
    yield Case("add with broadcasting", group, ROWS, _and(lambda s: s[1:]), lambda _, x, row: x + row)
    yield Case("< of two Matrices", group, ROWS, _like("normal", "normal"), lambda _, a, b: a < b)


def _made_and_copied() -> Iterator[Case]:
    group, x = "creation and copies", _like("normal")
    yield from _plain(group, ROWS, _like("fixed"), "ones_like zeros_like")
    for name in ("ones", "zeros", "rand", "randn"):
        yield Case(name, group, ROWS, _like("fixed"), lambda m, x, n=name: getattr(m, n)(x.shape), "rand" in name)
    yield Case("full", group, ROWS, _like("fixed"), lambda m, x: m.full(x.shape, 2.5))
    yield Case("arange", group, ROWS, _like("fixed"), lambda m, x: m.arange(x.shape[0] * x.shape[1]))
    yield Case("concat", group, ROWS, _like("normal", "normal"), lambda m, a, b: m.concat([a, b], 1))
    yield Case("stack", group, ROWS, _like("normal", "normal"), lambda m, a, b: m.stack([a, b]))
    yield Case("split and a product", group, ROWS, x, lambda m, x: m.mul(*m.split(x, x.shape[1] // 2, 1)[:2]))
    yield Case("contiguous of a transpose", group, ROWS, x, lambda _, x: x.T.contiguous())
    yield Case("astype", group, ROWS, x, lambda m, x: x.astype("bfloat16") if m is pm else x.bfloat16())
    for mode in ("constant", "reflect"):
        yield from _plain(group, IMAGES, x, "pad", (1, 2, 2, 1), mode, label=mode)
    yield from _plain(group, IMAGES, lambda s: [Operand((s[0], s[1] // 4 * 4, *s[2:]))], "pixel_shuffle", 2)
    yield from _plain(group, IMAGES, x, "pixel_unshuffle", 2)


def _reductions() -> Iterator[Case]:
    group, x, channels = "reductions and norms", _like("normal"), lambda s: s[1:2]
    for name in ("sum", "mean", "max", "min", "argmax", "argmin"):
        for label, axis in (("of rows", 1), ("of columns", 0)):

            def call(m: ModuleType | Torch, x: Tensor, name: str = name, axis: int = axis) -> Tensor:
                return getattr(x, f"a{name}" if m is not pm and name in ("max", "min") else name)(axis)

            yield Case(f"{name} {label}", group, ROWS, x, call)
    yield from _plain(group, ROWS, x, "softmax log_softmax", -1)
    yield from _plain(group, ROWS, _like("normal", "normal"), "l1_loss mse_loss")
    yield from _plain(group, ROWS, _and(lambda s: Operand(s[:1], "index", s[1])), "cross_entropy")
    yield from _plain(group, IMAGES, x, "instance_norm")
    affine = _and(channels, channels)
    yield Case("layer_norm", group, ROWS, affine, lambda m, x, *w: m.layer_norm(x, x.shape[1:], *w))
    yield Case("rms_norm", group, ROWS, _and(channels), lambda m, x, w: m.rms_norm(x, x.shape[1:], w))
    yield Case("batch_norm", group, IMAGES, affine, lambda m, x, *w: m.batch_norm(x, None, None, *w, True))
    yield Case("group_norm", group, IMAGES, affine, lambda m, x, *w: m.group_norm(x, 1 if x.shape[1] % 8 else 8, *w))


def _products() -> Iterator[Case]:
    group = "products and convolutions"
    yield from _plain(group, SQUARES, _and(lambda s: s[::-1]), "matmul")
    yield from _plain(group, SQUARES, _and(lambda s: s, lambda s: s[:1]), "linear")
    yield from _plain(group, HEADS, _like("normal", "normal", "normal"), "scaled_dot_product_attention")
    yield Case("einsum", group, HEADS, _like("normal", "normal"), lambda m, *x: m.einsum("bhid,bhie->bhde", *x))
    weight = _and(lambda s: (s[1], s[1], *[3] * (len(s) - 2)))
    for axes, shapes in enumerate((SIGNALS, IMAGES, VOLUMES), 1):
        yield from _plain(group, shapes, weight, f"conv{axes}d conv_transpose{axes}d", None, 1, 1)


def _windows() -> Iterator[Case]:
    group, x = "pools and resampling", _like("normal")
    for axes, shapes in enumerate((SIGNALS, IMAGES), 1):
        yield from _plain(group, shapes, x, f"avg_pool{axes}d max_pool{axes}d min_pool{axes}d", 2)
        yield from _plain(group, shapes, x, f"adaptive_avg_pool{axes}d", 7)
    yield from _plain(group, IMAGES, x, "upsample2d", 2)
    for mode in ("bilinear", "bicubic"):
        yield from _plain(group, IMAGES, x, "interpolate", None, 1.5, mode, label=mode)
    grid = _and(lambda s: Operand((s[0], *s[2:], 2), "unit"))
    yield from _plain(group, IMAGES, grid, "grid_sample", "bilinear", "zeros", False)


def _written(_: ModuleType | Torch, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    y = x.clone()
    y[rows] = values
    return y


def _indices() -> Iterator[Case]:
    group, x = "indexing, sums and sorts", _like("normal")
    rows, each = (lambda s: Operand(s[:1], "index", s[0])), (lambda s: Operand(s, "index", s[1]))
    yield Case("index_select", group, ROWS, _and(rows), lambda m, x, index: m.index_select(x, 0, index))
    yield Case("embedding", group, ROWS, _and(rows), lambda m, x, index: m.embedding(index, x))
    yield Case("gather", group, ROWS, _and(each), lambda m, x, index: m.gather(x, 1, index))
    pairs = _and(rows, lambda s: Operand(s[:1], "index", s[1]))
    yield Case("x[rows, columns]", group, ROWS, pairs, lambda _, x, a, b: x[a, b])
    yield Case("x[mask]", group, ROWS, _like("normal", "mask"), lambda _, x, mask: x[mask])
    yield Case("x[rows] = y", group, ROWS, _and(lambda s: Operand(s[:1], "permutation"), lambda s: s), _written)
    for label, axis in (("of rows", 1), ("of columns", 0)):
        yield from _plain(group, ROWS, x, "cumsum", axis, label=label)
    yield from _plain(group, LOGITS, x, "cumsum", 1, label="of long rows")
    yield Case("sort", group, ROWS, x, lambda m, x: m.sort(x, stable=True))
    yield Case("sort of long rows", group, LOGITS, x, lambda m, x: m.sort(x, stable=True))
    yield Case("topk", group, LOGITS, x, lambda m, x: m.topk(x, min(x.shape[1], 50)))
    yield from _plain(group, LOGITS, _like("fixed"), "multinomial", 1, is_random=True)


CASES = {
    case.name: case
    for family in (_indices, _pointwise, _made_and_copied, _windows, _reductions, _products)
    for case in family()
}
UNTIMED = {name for name in pm.__all__ if name.islower()} - {name.split()[0] for name in CASES} - {*NOT_OPERATORS}
