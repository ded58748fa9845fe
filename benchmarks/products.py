"""Matrix products beside PyTorch's, ggml's in float16, and a copy of the weights.

Both sides repeat each call in one graph, so that its launch hardly counts, and TF32 is off. A product with few rows
takes turns among copies of its second operand, so that, as in a decoder, it does not find that in the device's cache.
PyTorch has no product with these quantized weights, so it multiplies them unpacked.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import choices
import measure
import numpy as np
import torch

import pumice as pm
from pumice.engine.ir.dtypes import UINT4X2
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.plan import Plan, make_plan
from pumice.ml.kernels.matmul_tiles import FEW_ROWS
from pumice.ml.ops.copies import Convert
from pumice.ml.ops.products import Linear, Matmul
from pumice.ml.ops.quantized import QuantizedLinear

COLD_BYTES = 160 << 20  # several times any GPU's cache
MOST_COPIES = 200


class Case(NamedTuple):
    form: str  # one of FORMS
    rows: int
    depth: int
    columns: int
    dtype: str = "float16"
    count: int = 1

    def __str__(self) -> str:
        return f"{self.form} " + f"{self.count} of " * (self.count > 1) + f"{self.rows}×{self.depth}×{self.columns}"


# Whether a and b are stored transposed. A linear layer has a bias, and the quantized ones have blocks of 32.
FORMS = {"linear": (0, 1), "a@b": (0, 0), "a@b.T": (0, 1), "a.T@b": (1, 0), "4-bit": (0, 1), "8-bit": (0, 1)}
MANY_ROWS = [
    ("linear", 4096, 4096, 4096), ("linear", 6400, 768, 3072), ("linear", 256, 768, 3072), ("linear", 197, 768, 2304),
    ("linear", 128, 3072, 768), ("linear", 32, 576, 1536), ("a@b", 1370, 1536, 384), ("a@b", 77, 768, 50257),
    ("a@b", 1001, 1003, 999), ("a.T@b", 768, 6304, 3072),
]  # fmt: skip
FEW = [
    ("linear", 1, 576, 1536), ("linear", 1, 4096, 4096), ("a@b", 1, 576, 1536), ("a@b", 1, 4096, 4096),
    ("linear", 8, 4096, 4096), ("a@b", 1, 768, 50257),
]  # fmt: skip
CASES = [
    *(Case(*sizes, dtype) for dtype in ("float16", "float32") for sizes in (*MANY_ROWS, *FEW)),
    *(Case("a@b.T", 197, 64, 197, dtype, 96) for dtype in ("float16", "float32")),
    Case("a@b.T", 3, 64, 2000, count=3),
    Case("a@b", 3, 2000, 64, count=3),
    *(Case("4-bit", rows, *sizes) for rows in (1, 8, 512) for sizes in ((576, 1536), (4096, 4096))),
    Case("4-bit", 1, 4096, 4096, "float32"),
    Case("8-bit", 1, 4096, 4096),
]
SMALL = [Case("linear", 33, 64, 48, "float32"), Case("a@b", 1, 64, 48), Case("4-bit", 1, 64, 48)]


@functools.cache
def _pattern(dtype: str) -> np.ndarray:
    random = np.random.default_rng(0)
    return random.integers(0, 256, 100_003, dtype) if dtype == "uint8" else random.uniform(-1, 1, 100_003).astype(dtype)


class Work:
    """A case's operands on the device."""

    def __init__(self, case: Case, is_cold: bool = False) -> None:
        self.case, self.engine = case, pm.default_engine()
        form, rows, depth, columns, dtype, count = case
        batch, flips = (count,) * (count > 1), FORMS[form]
        self.a, self.b = (
            np.resize(_pattern(dtype)[start:], (*batch, *shape[:: 1 - 2 * flip])).swapaxes(-1, -1 - flip)
            for start, shape, flip in zip((0, 12), ((rows, depth), (depth, columns)), flips, strict=True)
        )
        self.bias = np.resize(_pattern(dtype), columns) if form == "linear" else None
        if form.endswith("bit"):
            bits = int(form[0])
            codes = np.resize(_pattern("uint8"), (columns, depth // 32, 4 * bits))
            scales = np.resize(_pattern(dtype), codes.shape[:2]) / 2 ** (bits - 1)
            self.contract, self.arrays = (
                QuantizedLinear(False),
                [self.a, codes.view(UINT4X2 if bits == 4 else "u1"), scales],
            )
        elif form == "linear":
            self.contract, self.arrays = Linear(), [self.a, self.b.T, self.bias]
        else:
            self.contract, self.arrays = Matmul(), [self.a, self.b]
        self.inputs = [
            self.engine.upload(x, np.argsort([-s for s in x.strides], stable=True).tolist()) for x in self.arrays
        ]
        self.specs = [view.spec for view in self.inputs]
        self.bytes = sum(spec.extent for spec in self.specs[1:])
        is_cold = (is_cold or rows <= FEW_ROWS) and not measure.is_small()
        self.copies = min(-(-COLD_BYTES // self.bytes), MOST_COPIES) if is_cold else 1

    @functools.cached_property
    def turns(self) -> list[list[View]]:
        """The inputs of each turn."""
        return [[self.inputs[0], *map(self._copied, self.inputs[1:])] for _ in range(self.copies)]

    def _copied(self, view: View) -> View:
        with self.engine.queue.lock:
            copy = self.engine.output(view.spec)
            self.engine.queue.copy(view.address, copy.address, -(-view.spec.extent // 4) * 4)
        return copy

    def plan(self, *disabled: str) -> Plan:
        """Without the named kernels."""
        self.engine.tuning.disabled = {f"matmul/{name}" for name in disabled}
        try:
            return make_plan(self.engine, self.contract, self.specs)
        finally:
            self.engine.tuning.disabled = set()

    def our_time(self, plan: Plan, repeats: int) -> tuple[float, np.ndarray]:
        """Microseconds, and the result."""
        engine = self.engine
        with engine.queue.lock:
            y, launches = engine.output(plan.outputs[0]), []
            scratch = {i: engine.allocate(one.extent) for i, one in enumerate(plan.extras) if isinstance(one, Spec)}
            for inputs in self.turns:
                extras = [
                    scratch.get(i) or engine.prepack(one, inputs[one.source]).storage
                    for i, one in enumerate(plan.extras)
                ]
                launches.append((plan.program, [one.address for one in (*inputs[: len(plan.inputs)], y, *extras)]))
            recorded = engine.queue.record(launches * repeats)
        took = measure.timed(lambda: engine.queue.launch(recorded), engine.synchronize, 0.03)[0]
        return 1e3 * took / len(launches) / repeats, engine.download(y)

    def their_time(self, repeats: int) -> tuple[float, torch.Tensor]:
        measure.use_precision("float32")
        b = self.contract.operands(*self.arrays)[0].astype(self.a.dtype) if self.case.form.endswith("bit") else self.b
        a, b, bias = (None if x is None else torch.from_numpy(x).to(measure.DEVICE) for x in (self.a, b, self.bias))
        calls = [
            functools.partial(torch.matmul, a, one) if bias is None else functools.partial(torch.addmm, bias, a, one)
            for one in (b.clone() for _ in range(self.copies))
        ]
        calls[0]()
        graph = measure.graphed(lambda: [call() is None for call in calls * repeats])
        wanted = a.float() @ b.float() + (0 if bias is None else bias)
        return 1e3 * measure.timed(graph, measure.synchronize, 0.03)[0] / len(calls) / repeats, wanted

    def copy_time(self, repeats: int) -> float:
        """Of moving as many bytes as the product reads: half of them in, and half out."""
        engine, spec = self.engine, Spec.dense((self.bytes // 32 * 4,), np.dtype("float32"))
        engine.link([plan := make_plan(engine, Convert("float32", (0,)), [spec])])
        with engine.queue.lock:
            y = engine.output(spec)
            recorded = engine.queue.record(
                [(plan.program, [one[1].address, y.address]) for one in self.turns] * repeats
            )
        took = measure.timed(lambda: engine.queue.launch(recorded), engine.synchronize, 0.03)[0]
        return 1e3 * took / self.copies / repeats


def plans_of(work: Work) -> dict[str, Plan | None]:
    """The rule's, and the one for a device with KHR cooperative matrices alone."""
    rule = work.plan()
    return {"µs": rule, "KHR µs": work.plan("workgroup") if rule.choices[0].chosen.startswith("workgroup") else None}


def compare(work: Work, plans: dict[str, Plan | None]) -> dict[str, Any]:
    case, flops = work.case, plans["µs"].flops
    repeats = 1 if measure.is_small() else max((200 if flops < 2e9 else 20 if flops < 5e10 else 5) // work.copies, 1)
    theirs, wanted = work.their_time(repeats)
    times = dict.fromkeys(plans)
    for name, plan in plans.items():
        if plan is not None:
            times[name], got = work.our_time(plan, repeats)
            allowed = 2e-3 if case.dtype == "float16" else 2e-5
            measure.require_close(f"{case} {case.dtype}, {name}", measure.error(got, wanted), allowed)
    is_shared = case.dtype == "float16" and not case.form.endswith("bit")  # ggml's float32 products round to float16
    call = ("product", work.a, work.b.swapaxes(-1, -2), work.copies, repeats) if is_shared else ()
    ours = times["µs"], times["KHR µs"] or times["µs"]
    unbiased = wanted if work.bias is None else wanted - torch.from_numpy(work.bias).to(measure.DEVICE)
    return {
        "product": str(case),
        "dtype": case.dtype,
        **times,
        "copy µs": work.copy_time(repeats) if case.rows <= FEW_ROWS else None,
        "PyTorch µs": theirs,
        "× PyTorch": theirs / times["µs"],
        **measure.beside_ggml(case, ours, unbiased, 2e-3, *call),
        "TFLOP/s": flops / times["µs"] / 1e6,
        "kernel": plans["µs"].choices[0].chosen,
    }


def run() -> Iterator[dict[str, Any]]:
    measure.forget_tuning()
    cases = [case for case in (SMALL if measure.is_small() else CASES) if choices.wanted(f"{case} {case.dtype}")]
    waiting = [(work, plans_of(work)) for work in map(Work, cases)]
    pm.default_engine().link([plan for _, plans in waiting for plan in plans.values() if plan is not None])
    rows = []
    while waiting:
        rows.append(compare(*waiting.pop(0)))
        yield rows[-1]
    yield from measure.means_beside_ggml(rows)
