"""Times the ways to run a matrix product, and checks that they agree.

The rule in ml/kernels/matmul_tiles.py is fitted to this. Usage: sweep_products.py OUT.json [part of a case's name ...]
"""

import dataclasses
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import products
from products import Case, Work

import pumice as pm
from pumice.engine.ir.spec import Spec
from pumice.engine.lowering.plan import Plan
from pumice.engine.runtime import timing
from pumice.ml.kernels import matmul_tiles

TURNS = 10
LAYERS = [
    *(("linear", m, k, n) for m in (16, 64, 197, 1370, 6304) for k, n in ((768, 768), (3072, 768), (384, 1536))),
    ("linear", 16, 4096, 4096), ("linear", 512, 4096, 4096), ("linear", 3136, 96, 384), ("linear", 50176, 96, 288),
    ("linear", 50176, 384, 96), ("linear", 77, 512, 49408), ("linear", 32, 2048, 1000), ("a@b", 4096, 4096, 4096),
    ("a@b", 197, 768, 2304), ("a@b", 128, 3072, 768), ("a@b", 6304, 768, 3072), ("a.T@b", 384, 12544, 96),
]  # fmt: skip
DECODER = (576, 192), (1536, 576), (576, 1536), (768, 3072), (3072, 768), (4096, 4096), (576, 49152)
CASES = [
    *products.CASES,
    *(Case(*sizes, dtype) for sizes in LAYERS for dtype in ("float16", "float32")),
    *(Case(form, 1, *sizes) for form in ("linear", "a@b", "4-bit") for sizes in DECODER),
    *(Case(form, 1, *sizes, "float32") for form in ("linear", "a@b", "4-bit") for sizes in DECODER[1::2]),
    *(Case(form, rows, *sizes) for form in ("linear", "a@b", "4-bit") for rows in (4, 8) for sizes in DECODER[1::2]),
    *(Case("linear", 8, *sizes, "float32") for sizes in DECODER[1::2]),
    *(Case("4-bit", m, k, n, dtype) for m in (16, 128) for k, n in DECODER[1::4] for dtype in ("float16", "float32")),
    *(Case("a@b.T", 1, 64, n, count=count) for n, count in ((256, 12), (1024, 12), (4096, 32))),
    *(Case("a@b", 1, n, 64, count=count) for n, count in ((256, 12), (1024, 12), (4096, 32))),
    *(Case(form, *sizes, "float16", 12) for form, sizes in (("a@b.T", (1024, 64, 1024)), ("a@b", (1024, 1024, 64)))),
]  # fmt: skip


def plans_of(work: Work) -> tuple[matmul_tiles.Product, dict[str, Plan]]:
    """The product as the rule sees it, and a plan for each way. The rule's own choice comes first."""
    with mock.patch.object(matmul_tiles, "rank", wraps=matmul_tiles.rank) as rank:
        work.plan()
    product, device = rank.call_args.args
    ways = [matmul_tiles.rank(product, device)[0]]
    if product.problem.rows <= 8:
        ways += matmul_tiles.streaming(product, device)
    if product.problem.rows > 1:
        offered = matmul_tiles.COOPERATIVE if product.problem.halves else matmul_tiles.SHARED
        ways += matmul_tiles.tilings(
            product, device, [t for t in offered if t.rows <= max(4 * product.problem.rows, 32)]
        )
    plans = {}
    for way in dict.fromkeys(ways):
        with mock.patch.object(matmul_tiles, "rank", lambda *_, way=way: [way]):
            plans[str(way)] = work.plan()
    return product, plans


def measure(work: Work, plans: dict[str, Plan]) -> tuple[dict[str, float], list[str]]:
    """The microseconds of each plan, and the names of those whose result differs from the first's."""
    engine, (spec,) = work.engine, next(iter(plans.values())).outputs
    first, errors = None, []
    for plan in plans.values():
        y = pm.full(spec.shape, np.nan, spec.dtype)
        with engine.queue.lock:
            engine.launch(plan, work.inputs, [y._view])
        first = y if first is None else first
        errors.append((abs(y - first).max() / abs(first).max()).astype("float32"))
    wrong = [name for name, error in zip(plans, errors, strict=True) if not error.item() < 2e-3]
    sizes = ([one.extent if isinstance(one, Spec) else 0 for one in plan.extras] for plan in plans.values())
    scratch = [engine.allocate(max(column)) for column in itertools.zip_longest(*sizes, fillvalue=0)]
    launches = []
    with engine.queue.lock:
        for plan, inputs in zip([*plans.values()] * TURNS, itertools.cycle(work.turns)):
            extras = [
                own if isinstance(one, Spec) else engine.prepack(one, inputs[one.source]).storage
                for one, own in zip(plan.extras, scratch, strict=False)
            ]
            launches.append((plan, [one.address for one in (*inputs, y._view, *extras)]))
    took = [sum(one.seconds for one in run) for run in timing.time_launches(engine, launches)][len(plans) * 3 :]
    return {name: 1e6 * float(np.median(took[i :: len(plans)])) for i, name in enumerate(plans)}, wrong


def main(path: str, *wanted: str) -> None:
    engine, rows = pm.default_engine(), []
    cases = [case for case in dict.fromkeys(CASES) if not wanted or any(p in f"{case} {case.dtype}" for p in wanted)]
    for work in (Work(case, is_cold=True) for case in cases):  # as in a network
        product, plans = plans_of(work)
        engine.link(list(plans.values()))
        times, wrong = measure(work, plans)
        best, name = min(times, key=times.get), f"{work.case} {work.case.dtype}"
        loss = next(iter(times.values())) / times[best]
        print(f"{name}: {times[best]:.1f} µs, {best}; rule {loss:.2f}×" + f"; WRONG {wrong}" * bool(wrong), flush=True)
        rows.append({"name": name, "case": work.case, "product": dataclasses.asdict(product), "times": times})
        Path(path).write_text(json.dumps({"device": engine.device.name, "units": engine.device.units, "rows": rows}))


if __name__ == "__main__":
    main(*sys.argv[1:])
