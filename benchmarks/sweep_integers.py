"""Times the tiles of the 8-bit products, and prints the costs for ml/kernels/integer_product.py.

Each product scales its sums and rounds them to bytes again, as a layer of a quantized network does.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np
from fit import fit_tile

import pumice as pm
from pumice.engine.ir.spec import UINT8
from pumice.engine.lowering.plan import Plan, make_plan
from pumice.engine.runtime import timing
from pumice.ml.kernels import integer_product
from pumice.ml.kernels.tiles import GemmProblem, GemmTiling, Tile
from pumice.ml.onnx.nodes.quantized import to_codes
from pumice.ml.ops.integer_products import integer_convolution, integer_matmul

LAUNCH = 3.0  # microseconds that every tile pays
# Rows, depth and columns; or images, side, channels in and out, kernel and stride.
CASES = [
    *((m, k, n) for m in (1, 16, 128, 512, 4096) for k, n in ((384, 384), (384, 1536), (1536, 384), (768, 3072))),
    (1, 4096, 4096), (128, 3072, 768), (4096, 3072, 768), (4096, 4096, 4096),
    *((images, 3584 // c, c, c, 3, 1) for images in (1, 4, 32) for c in (64, 128, 256, 512)),
    *((images, 3584 // c, a, b, 1, 1) for images in (1, 32) for c in (64, 256) for a, b in ((c, 4 * c), (4 * c, c))),
    (1, 224, 3, 64, 7, 2), (32, 224, 3, 64, 7, 2), (1, 112, 32, 16, 1, 1),
    (1, 256, 32, 32, 3, 1), (1, 56, 24, 144, 1, 1),
]  # fmt: skip


def _bytes(*shape: int) -> pm.Matrix:
    return pm.matrix(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


def layer(case: Sequence[int]) -> Callable[[], pm.Matrix]:
    zero, scale = pm.matrix(np.uint8(127)), pm.matrix(np.float32(3e3))
    if len(case) == 3:
        rows, depth, columns = case
        x, w, bias = _bytes(rows, depth), _bytes(columns, depth).T, pm.ones(columns)
    else:
        images, side, channels, outputs, kernel, stride = case
        x = _bytes(images, side, side, channels).permute(0, 3, 1, 2)
        w, bias = _bytes(outputs, kernel, kernel, channels).permute(0, 3, 1, 2), pm.ones((outputs, 1, 1))
        window = (stride, stride), [(kernel // 2, kernel // 2)] * 2, (1, 1), 1

    @pm.capture
    def call(x: pm.Matrix) -> pm.Matrix:
        sums = integer_matmul(x, w, zero, zero) if len(case) == 3 else integer_convolution(x, w, zero, zero, *window)
        return to_codes((sums.astype("float32") * bias + bias) / scale, 128, UINT8)

    return lambda: call(x)


def plans_of(case: Sequence[int]) -> tuple[GemmProblem, dict[Tile, Plan]]:
    """The product as the rule sees it, and a plan for each tile. The rule's own choice comes first."""
    engine = pm.default_engine()
    engine.forget_plans()
    with mock.patch.object(integer_product, "rank", wraps=integer_product.rank) as rank:
        layer(case)()
    (plan,) = (one for one in engine.plans.values() if any(c.family == "integer_product" for c in one.choices))
    key, ranked = plan.choices[0].key, integer_product.rank(*rank.call_args.args)
    plans = {tile: make_plan(engine, plan.contract, plan.inputs, {key: str(tile)}) for tile in ranked}
    engine.link(list(plans.values()))
    return rank.call_args.args[0], plans


def measure(plans: dict[Tile, Plan]) -> dict[Tile, float]:
    """Microseconds."""
    times = timing.race(pm.default_engine(), list(plans.values()), 0.05)
    return {tile: 1e6 * seconds for tile, seconds in zip(plans, times, strict=True)}


def main() -> None:
    by_tile = defaultdict(list)
    for case in CASES:
        problem, plans = plans_of(case)
        times = measure(plans)
        best = min(times, key=times.get)
        print(f"{case}: {times[best]:.1f} µs, {best}; rule {next(iter(times.values())) / times[best]:.2f}×", flush=True)
        for tile, took in times.items():
            least = min(times[other] for other in times if other.core == tile.core)
            by_tile[tile].append(((GemmTiling(tile, 0), problem, took), (least / took) ** 1.5))
    for tile, found in by_tile.items():
        timed, weights = zip(*found, strict=True)
        print(
            f"{tile}: {tuple(fit_tile(integer_product.estimate, timed, pm.default_engine().device, LAUNCH, weights))}"
        )


if __name__ == "__main__":
    main()
