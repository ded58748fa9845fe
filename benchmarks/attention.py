"""Attention, softmax and the norms beside PyTorch's own kernels, forward and backward, and attention beside ggml's.

Each side runs a call many times in one submit, one after the other, so no figure holds any time of Python's. Heads lie
as a projection leaves them, [batch, tokens, heads, width]. Every result is checked against PyTorch in float32.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, TypeVar

import choices
import measure
import numpy as np
import torch
from clock import timed

import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.lowering.plan import Launch

Tensor = TypeVar("Tensor", torch.Tensor, pm.Matrix)

ALLOWED = {"float32": 1e-4, "float16": 1e-2}  # of the largest magnitude


@dataclass(frozen=True)
class Attention:
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    width: int
    options: dict = field(default_factory=dict)
    key_heads: int = 0
    mask: tuple = ()
    trains: bool = False

    def operands(self) -> list[tuple[int, ...]]:
        queries, keys = (min(n, 40) if measure.is_small() else n for n in (self.queries, self.keys))
        batch, key_heads = 1 if measure.is_small() else self.batch, self.key_heads or self.heads
        shapes = [(batch, queries, self.heads, self.width), *[(batch, keys, key_heads, self.width)] * 2]
        return shapes + [tuple(map(min, self.mask, (batch, self.heads, queries, keys)))] * bool(self.mask)

    def call(self, library: ModuleType, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor:
        q, k, v = (one.transpose(1, 2) for one in (q, k, v))
        return library.scaled_dot_product_attention(q, k, v, *mask, **self.options)


@dataclass(frozen=True)
class Rows:
    function: str
    rows: int
    length: int
    trains: bool = False

    @property
    def name(self) -> str:
        return f"{self.function} {self.rows:,} × {self.length:,}"

    def operands(self) -> list[tuple[int, ...]]:
        weights = {"layer_norm": 2, "rms_norm": 1}.get(self.function, 0)
        return [(min(self.rows, 8) if measure.is_small() else self.rows, self.length), *[(self.length,)] * weights]

    def call(self, library: ModuleType, x: Tensor, *weights: Tensor) -> Tensor:
        return getattr(library, self.function)(x, (self.length,) if weights else -1, *weights)


CASES = (
    Attention("8 heads × 1,536 × 64", 1, 8, 1536, 1536, 64),
    Attention("384 × 256 × 64", 32, 12, 256, 256, 64),
    Attention("32 × 4,096 × 64", 1, 32, 4096, 4096, 64, trains=True),
    Attention("ViT, 12 × 197 × 64", 1, 12, 197, 197, 64),
    Attention("ViT, 12 × 1,370 × 64", 1, 12, 1370, 1370, 64),
    Attention("ViT at batch 32, 384 × 197 × 64", 32, 12, 197, 197, 64, trains=True),
    Attention("padding mask, 12 × 128 × 64", 1, 12, 128, 128, 64, mask=(1, 1, 1, 128)),
    Attention("windows with a bias, 192 × 49 × 32", 64, 3, 49, 49, 32, mask=(1, 3, 49, 49)),
    Attention("causal, 16 × 2,048 × 128", 1, 16, 2048, 2048, 128, {"is_causal": True}),
    Attention("one wide head, 4,096 × 512", 1, 1, 4096, 4096, 512),
    Attention("one query, 32 × 2,048 × 128", 1, 32, 1, 2048, 128),
    Attention("one query, 32 on 8 × 2,048 × 64", 1, 32, 1, 2048, 64, {"enable_gqa": True}, 8),
    Rows("layer_norm", 197, 768),
    Rows("layer_norm", 6304, 768, trains=True),
    Rows("rms_norm", 1, 4096),
    Rows("rms_norm", 8192, 4096),
    Rows("softmax", 2364, 197),
    Rows("softmax", 32768, 1024, trains=True),
    Rows("softmax", 1, 151936),
)


def our_microseconds(engine: pm.Engine, launches: Sequence[Launch], repeats: int) -> float:
    with engine.queue.lock:
        recorded = engine.queue.record([(launch.plan.program, launch.addresses) for launch in launches] * repeats)

    def submit() -> None:
        with engine.queue.lock:
            engine.queue.launch(recorded)

    return 1e3 * timed(submit, engine.synchronize, 0.06)[0] / repeats


def their_microseconds(call: Callable[[], object], repeats: int) -> float:
    def repeated() -> None:
        for _ in range(repeats):
            call()

    call()
    return 1e3 * timed(measure.graphed(repeated), measure.synchronize, 0.06)[0] / repeats


@functools.cache
def khr_engine() -> pm.Engine:
    """The default device without cooperative matrix 2."""
    device = pm.default_engine().device
    features = frozenset(name for name in device.features if not name.startswith("cooperative_matrix2"))
    return pm.Engine(replace(device, features=features))


def for_ggml(
    case: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """Heads first. It has no causal flag, and each query needs its own row of a mask."""
    q, k, v = (one.transpose(1, 2).cpu().numpy() for one in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    if case.options.get("is_causal"):
        mask = torch.full((1, 1, queries, keys), -torch.inf).triu(1)
    return q.astype("float32"), k, v, mask if mask is None else mask.expand(-1, -1, queries, keys).half().cpu().numpy()


def compare(case: Attention | Rows, dtype: str, trains: bool) -> dict[str, float | None]:
    """The columns for the forward alone, or with the backward."""
    torch.manual_seed(0)
    given = [torch.randn(shape, device=measure.DEVICE).to(measure.use_precision(dtype)) for shape in case.operands()]
    seed = None

    def theirs(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        nonlocal seed
        operands = [one.detach().requires_grad_(trains) for one in operands]
        y = case.call(torch.nn.functional, *operands)
        seed = torch.randn_like(y) if seed is None else seed
        return [y, *(torch.autograd.grad(y, operands, seed.to(y.dtype)) if trains else ())]

    def ours(engine: pm.Engine) -> tuple[float, int]:
        operands = [pm.matrix(one.cpu().numpy(), requires_grad=trains, engine=engine) for one in given]
        our_seed = pm.matrix(seed.cpu().numpy(), engine=engine) if trains else None
        with observe(measure.Launches()) as launches:
            y = case.call(pm, *operands)
            if trains:
                y.backward(our_seed)
        for got, want in zip([y.detach(), *(one.grad for one in operands if trains)], wanted, strict=True):
            measure.require_close(f"{case.name}, {dtype}", measure.error(got, want), ALLOWED[dtype])
        repeats = 1 if measure.is_small() else min(max(int(1000 / our_microseconds(engine, launches, 1)), 2), 200)
        return our_microseconds(engine, launches, repeats), repeats

    theirs(given)
    wanted = theirs([one.float() for one in given])
    took, repeats = ours(pm.default_engine())
    their_time = their_microseconds(lambda: theirs(given), repeats)
    row = {f"{dtype} µs": took, f"PyTorch {dtype} µs": their_time, f"{dtype} ratio": their_time / took}
    if dtype == "float32":
        return row
    is_shared = isinstance(case, Attention) and not trains
    row["KHR µs"] = khr = ours(khr_engine())[0] if is_shared else None
    call = ("attention", *for_ggml(case, *given), repeats) if is_shared else ()
    result = wanted[0].transpose(1, 2) if is_shared else None
    return row | measure.beside_ggml(case.name, (took, khr), result, ALLOWED[dtype], *call)


def compile_ours(case: Attention | Rows, dtype: str, engine: pm.Engine, trains: bool) -> None:
    operands = [pm.zeros(shape, dtype, engine=engine) for shape in case.operands()]
    y = case.call(pm, *(pm.nn.Parameter(one) if trains else one for one in operands))
    if trains:
        y.backward(pm.zeros(y.shape, dtype, engine=engine))


def run() -> Iterator[dict[str, Any]]:
    rows, cases = [], [case for case in CASES if choices.wanted(case.name)]
    calls = [(case, dtype, pm.default_engine(), case.trains) for case in cases for dtype in ALLOWED]
    calls += [(case, "float16", khr_engine(), False) for case in cases]
    with ThreadPoolExecutor(8) as workers:  # One after the other, the kernels take longer to compile than to time.
        list(workers.map(lambda call: compile_ours(*call), calls))
    for case in cases:
        for trains in (False, True)[: 1 + case.trains]:
            rows.append({"work": case.name + ", with backward" * trains})
            for dtype in ALLOWED:
                rows[-1] |= compare(case, dtype, trains)
            yield rows[-1]
    yield from measure.means_beside_ggml(rows)
