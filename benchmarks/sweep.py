"""Times every tiling of the GEMM kernels on the convolutions of real networks, and checks that they agree.

The rule in ml/kernels/tiles.py is fitted to this. Usage: sweep.py OUT.json [part of a case's name ...]
"""

import dataclasses
import json
import sys
import time
from pathlib import Path

import numpy as np

import pumice as pm
from pumice.engine.ir.fused import Fused, Part
from pumice.engine.ir.storage import View
from pumice.engine.lowering.plan import make_plan
from pumice.engine.runtime import timing
from pumice.ml.kernels import tiles
from pumice.ml.ops.arithmetic import Add
from pumice.ml.ops.convolution import Conv2d, WeightGradient

# Batch, input channels, output channels, side, kernel, stride.
FORWARD = [
    (32, 256, 256, 64, 3, 1), (1, 3, 64, 224, 7, 2), (32, 3, 64, 224, 7, 2),
    *((n, c, c, 3584 // c, 3, 1) for n in (1, 32) for c in (64, 128, 256, 512)),
    *((n, c, 2 * c, 3584 // c, 3, 2) for n in (1, 32) for c in (64, 256)),
    *((n, a * c, b * c, 3584 // c, 1, 1) for n in (1, 32) for c in (64, 128, 256, 512) for a, b in ((1, 4), (4, 1))),
    (1, 32, 32, 512, 3, 1), (1, 96, 32, 512, 3, 1), (1, 192, 64, 256, 3, 1), (1, 128, 32, 256, 3, 1),
    (1, 384, 128, 128, 3, 1), (1, 256, 256, 64, 3, 1), (1, 64, 3, 512, 3, 1), (1, 2048, 1000, 1, 1, 1),
    (1, 64, 32, 256, 3, 1), (1, 128, 128, 128, 3, 1), (1, 64, 64, 256, 3, 1), (1, 64, 128, 128, 3, 1),
    (1, 144, 24, 56, 1, 1), (1, 96, 576, 14, 1, 1), (1, 128, 256, 64, 3, 1), (1, 128, 64, 128, 3, 1),
    (1, 256, 128, 64, 3, 1), (1, 96, 96, 96, 3, 1), (1, 32, 96, 512, 3, 1), (1, 128, 384, 128, 3, 1),
    *((1, 128, 32, side, 3, 1) for side in (56, 28, 14, 7)), (1, 16, 96, 112, 1, 1), (1, 40, 240, 28, 1, 1),
    (1, 480, 80, 14, 1, 1), (1, 1152, 192, 7, 1, 1), (1, 992, 128, 7, 1, 1), (1, 2048, 512, 64, 1, 1),
    (1, 512, 512, 16, 3, 1), (1, 256, 256, 32, 3, 1), (1, 96, 96, 35, 3, 1), (1, 24, 96, 260, 1, 1),
    (1, 32, 3, 512, 1, 1), (1, 3, 32, 512, 3, 1),
]  # fmt: skip
# With a residual added in the store.
RESIDUAL = [
    *((n, c, 4 * c, 3584 // c, 1, 1) for n in (1, 8, 32) for c in (64, 128, 256, 512)),
    *((32, c, c, 3584 // c, 3, 1) for c in (64, 256)), (1, 192, 64, 256, 3, 1), (1, 64, 64, 256, 3, 1),
]  # fmt: skip
WEIGHTS = [
    *((64, c, c, 3584 // c, 3, 1) for c in (64, 128, 256, 512)),
    (8, 32, 32, 256, 3, 1), (8, 192, 64, 128, 3, 1), (1, 64, 64, 56, 3, 1), (1, 512, 512, 7, 3, 1),
    (1, 64, 64, 512, 3, 1), (1, 128, 32, 256, 3, 1), (1, 256, 64, 56, 1, 1), (32, 1024, 256, 14, 1, 1),
]  # fmt: skip


def noise(shape: tuple[int, ...], dtype: str) -> View:
    return pm.default_engine().upload(np.resize(PATTERN.astype(dtype), shape), (0, 2, 3, 1))


PATTERN = np.random.default_rng(0).uniform(-0.5, 0.5, 100_003)


def main(path: str, *wanted: str) -> None:
    engine, started = pm.default_engine(), time.perf_counter()
    products = []

    def every_tiling(product: tiles.GemmProblem, device: object) -> list[tiles.GemmTiling]:
        products.append(product)
        patches, cooperative, shared = tiles.offered(product)
        return tiles.candidates(product, engine.device, [*patches, *cooperative] if product.halves else shared)

    engine.tuning.disabled = {"conv3x3/winograd", "conv3x3_weights/winograd"}
    tiles.rank = every_tiling  # type: ignore[assignment]
    cases = []
    for dtype in ("float16", "float32"):
        for kind, shapes in (
            ("forward", FORWARD),
            ("residual", RESIDUAL if dtype == "float16" else []),
            ("weights", WEIGHTS),
        ):
            for n, c, columns, side, k, s in shapes:
                name = f"{dtype} {kind} n{n} {c}>{columns} side{side} k{k} s{s}"
                if wanted and not any(part in name for part in wanted):
                    continue
                window = (s, s), ((k // 2,) * 2,) * 2, (1, 1), 1
                forward = kind != "weights"
                contract = Conv2d(*window) if forward else WeightGradient(*window, (k, k), dtype, (0, 1, 2, 3))
                other = (columns, c, k, k) if forward else (n, columns, side // s, side // s)
                inputs = [noise((n, c, side, side), dtype), noise(other, dtype)]
                if kind == "residual":
                    inputs.append(noise((n, columns, side, side), dtype))
                    contract = Fused((Part(contract, (0, 1)), Part(Add((None, None)), (3, 2))))
                specs = [view.spec for view in inputs]
                choice = make_plan(engine, contract, specs).choices[-1]
                plans = {
                    variant: make_plan(engine, contract, specs, {choice.key: variant}) for variant in choice.variants
                }
                cases.append((name, products[-1], inputs, plans))
    engine.link([plan for *_, plans in cases for plan in plans.values()])
    print(f"{len(engine.pipelines.built)} kernels after {time.perf_counter() - started:.0f} s", flush=True)

    rows = []
    for name, product, inputs, plans in cases:
        first, errors = None, []
        for plan in plans.values():
            y = pm.Matrix(View(engine.allocate(plan.outputs[0].extent), plan.outputs[0])).copy_(np.nan)
            with engine.queue.lock:
                engine.launch(plan, inputs, [y._view])
            first = y if first is None else first
            errors.append((abs(y - first).max() / abs(first).max()).astype("float32"))
        seconds = dict(zip(plans, timing.race(engine, list(plans.values()), 0.1), strict=True))
        wrong = [variant for variant, error in zip(plans, errors, strict=True) if not error.item() < 2e-3]
        rule, best = next(iter(plans)), min(seconds, key=seconds.__getitem__)
        print(
            f"{name}: {seconds[best] * 1e6:.1f} us, {plan.flops / seconds[best] / 1e12:.0f} TFLOP/s, {best}; "
            f"rule {seconds[rule] / seconds[best]:.2f}x" + f"; WRONG {wrong}" * bool(wrong),
            flush=True,
        )
        rows.append({"name": name, "product": dataclasses.asdict(product), "seconds": seconds})
        found = {"device": engine.device.name, "units": engine.device.units, "rows": rows}
        Path(f"{path}.new").write_text(json.dumps(found))
        Path(f"{path}.new").replace(path)  # so that a run that is cut short leaves a whole file
    print(f"{time.perf_counter() - started:.0f} s in all")


if __name__ == "__main__":
    main(*sys.argv[1:])
