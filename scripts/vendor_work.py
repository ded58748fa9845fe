"""The work that scripts/check-vendors builds: each operator's signature, found by running programs on a dry engine."""

import contextlib
import dataclasses
import importlib.util
import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import pumice as pm
from pumice.engine.ir.contract import CONTRACTS
from pumice.engine.ir.formulas import substitute
from pumice.engine.ir.spec import DType, channels_last
from pumice.engine.lowering.plan import Plan
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.ml import load_contracts
from pumice.ml.ops.copies import in_order
from pumice.ml.ops.decoding import attended_product, vector_products
from pumice.ml.ops.integer_products import integer_matmul
from pumice.ml.ops.quantized import quantized_linear
from pumice.ml.ops.vector_products import vector_product
from pumice.ml.samples import Sample
from pumice.tracing.dry_run import DryChecker, DryEngine
from pumice.tracing.selfcheck import cases_of, run_all_ways

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))
import networks

DTYPES = "float32", "float16"
SIDES = {"resnet18": 224, "mobilenet_v2": 224, "resnet50": 224, "unet": 512, "rrdb": 256}
Programs = Iterator[tuple[str, Callable[[], object]]]


class Collector(DryEngine):
    """Notes the signature of each plan that it makes, with the name of the first program that needed it."""

    def __init__(self, real: pm.Engine) -> None:
        super().__init__(real)
        self.program = ""
        self.signatures: dict[tuple[Any, ...], str] = {}

    def check_driver(self, plan: Plan) -> None:
        signature = substitute((plan.contract, plan.inputs, plan.watches_overflow), lambda size: size.hint)
        self.signatures.setdefault(signature, self.program)

    def _build(self, dispatch: ComputeDispatch) -> None:
        pass


@cache
def named_samples() -> dict[str, tuple[Sample, DType]]:
    load_contracts()
    return {
        f"case {number} of {name}: {sample}, {floats}": (sample, floats)
        for name, contract in CONTRACTS.items()
        for number, (sample, floats) in enumerate(cases_of(contract) if "samples" in vars(contract) else ())
    }


def _dry_run(sample: Sample, floats: DType) -> None:
    with contextlib.suppress(ValueError, LookupError):  # A sample may read a result, and those are noise here.
        run_all_ways(sample, floats, pm.default_engine(), DryChecker)


def samples(quick: bool) -> Programs:
    return ((name, partial(_dry_run, *case)) for name, case in named_samples().items())


def _run(build: Callable[[], Any], shape: tuple[int, ...], dtype: str, trains: bool) -> None:
    model, x = build().astype(dtype).train(trains), pm.zeros(shape, dtype=dtype)
    optimizer = pm.optim.Adam(model.parameters(), 1e-4)

    def step(x: pm.Matrix) -> None:
        model(x).astype("float32").mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with contextlib.nullcontext() if trains else pm.no_grad():
        pm.capture(step if trains else model)(x)


def own_networks(quick: bool) -> Programs:
    """The networks of the inference and training benchmarks, and a transformer's layer for each usual width of head."""
    builds = {name: (partial(getattr(networks, name), pm.nn), (3, side, side)) for name, side in SIDES.items()}
    builds["unet"] = partial(networks.unet, pm.nn, pm.concat), builds["unet"][1]
    builds["rrdb"] = partial(networks.rrdb, pm.nn, pm.concat, blocks=1), builds["rrdb"][1]
    builds = dict(list(builds.items())[: 2 if quick else None])
    for width in (64,) if quick else (32, 64, 80, 128, 256):
        layer = partial(pm.nn.TransformerEncoderLayer, 8 * width, 8, 32 * width, batch_first=True)
        builds[f"a transformer with heads of {width}"] = layer, (512, 8 * width)
    for (name, (build, shape)), dtype in itertools.product(builds.items(), DTYPES):
        for batch, trains in ((1, False), (8, True)) if quick else ((1, False), (8, False), (8, True)):
            yield (
                f"{name}, {dtype}, batch {batch}" + ", training" * trains,
                partial(_run, build, (batch, *shape), dtype, trains),
            )


def _benchmark_step(name: str, batch: int, side: int, dtype: str) -> None:
    import training

    x = pm.zeros((batch, 3, side, side), dtype=dtype)
    training.our_step(name, dtype)(x, x.astype("float32") if name == "unet" else pm.zeros((batch,), dtype="int64"))


def large_batches(quick: bool) -> Programs:
    """The training benchmark's own steps, with their losses and loss scaling, and inference on 32 images."""
    if quick:
        return
    import training

    for dtype in DTYPES:
        resnet50 = partial(networks.resnet50, pm.nn)
        yield f"resnet50, {dtype}, batch 32", partial(_run, resnet50, (32, 3, 224, 224), dtype, False)
        for name, batch, side in training.CASES:
            yield f"{name}, {dtype}, batch {batch}, training", partial(_benchmark_step, name, batch, side, dtype)


def _call(case: Any, operands: list[pm.Matrix], trains: bool) -> None:
    for x in operands:
        x.requires_grad = trains
    y = case.call(pm, *operands)
    if trains:
        y.backward(pm.ones_like(y))


def _attend(case: Any, dtype: str) -> None:
    _call(case, [pm.zeros(shape, dtype=dtype) for shape in case.operands()], case.trains)


def _slide(case: Any, dtype: str, is_plain: bool) -> None:
    x = pm.zeros((16, 64, *case.size), dtype=dtype)
    weights = [pm.zeros((64, 1, *case.kernel), dtype=dtype)] if case.kernel else []
    _call(case, [x if is_plain else in_order(x, channels_last(x.ndim)), *weights], trains=True)


def _recur(units: int, dtype: str) -> None:
    with pm.no_grad():
        pm.nn.LSTM(units, units).astype(dtype)(pm.zeros((64, 1, units), dtype=dtype))


def _other_filters() -> Iterator[Any]:
    """Wider windows and other scales than the bandwidth benchmark's, which need the most registers."""
    from bandwidth import Case

    for kernel, stride in (
        *(((n, n), 1) for n in (5, 9, 11, 13, 31)),
        ((5, 5), 2),
        ((7, 7), 2),
        ((1, 21), 1),
        ((31,), 1),
    ):
        size, options = (256, 256) if len(kernel) == 2 else (65536,), {"stride": stride, "groups": 64}
        yield Case(f"depthwise {kernel} stride {stride}", f"conv{len(kernel)}d", size, 1, options, kernel)
    for kind, kernel, stride in (*(("max", n, 1) for n in (3, 5, 13)), ("avg", 5, 1), ("avg", 7, 1), ("avg", 4, 4)):
        options = {"kernel_size": kernel, "stride": stride, "padding": (kernel - 1) // 2}
        yield Case(f"{kind} pool {kernel} stride {stride}", f"{kind}_pool2d", (256, 256), 1, options)
    scales = (64, 256), (80, 240), (160, 240), (100, 333), (256, 224), (256, 128), (256, 64)
    for mode, (side, to) in itertools.product(("bilinear", "bicubic", "lanczos3"), scales):
        options = {"size": to, "mode": mode, "antialias": to < side}
        yield Case(f"{mode} {side} to {to}", "interpolate", (side, side), 1, options)


def layers(quick: bool) -> Programs:
    """The cases of the attention and bandwidth benchmarks, and LSTMs. Large tensors get other kernels than samples."""
    if quick:
        return
    import attention
    import bandwidth

    for dtype in DTYPES:
        yield from ((f"{case.name}, {dtype}", partial(_attend, case, dtype)) for case in attention.CASES)
        for case, layout in itertools.product((*bandwidth.CASES, *_other_filters()), bandwidth.LAYOUTS):
            yield f"{case.name}, {layout}, {dtype}", partial(_slide, case, dtype, layout == "plain")
        yield from ((f"an LSTM of {units} units, {dtype}", partial(_recur, units, dtype)) for units in (128, 256))


def _decode(rows: int, width: int, dtype: str) -> None:
    x, scales = pm.zeros((rows, width), dtype=dtype), pm.zeros((2 * width, width // 32), dtype=dtype)
    pm.linear(x, pm.zeros((2 * width, width), dtype=dtype))
    for bits in (4, 8):
        quantized_linear(x, pm.zeros((*scales.shape, 4 * bits), dtype="uint8"), scales, bits=bits)
    a, b, zero = (pm.zeros(shape, dtype="int8") for shape in ((rows, width), (width, 2 * width), ()))
    integer_matmul(a, b, zero, zero)
    q, k = (pm.zeros((1, 8, length, 64 if width < 2048 else 128), dtype=dtype) for length in (rows, 1024))
    pm.scaled_dot_product_attention(q, k, k, is_causal=rows > 8)


def _step(width: int, dtype: str) -> None:
    """The forms that the product of one row takes in a captured step."""
    zeros, norm = partial(pm.zeros, dtype=dtype), {"norm": "rms_norm", "eps": 1e-5}
    x, angles, keys = zeros((width,)), [zeros((2, 32))] * 2, zeros((1, 1024, 64))
    codes = [pm.zeros((2 * width, width // 32, 16), dtype="uint8"), zeros((2 * width, width // 32))]
    for side in ([zeros((2 * width, width))], [zeros((width, 2 * width)).T], codes):
        vector_product(x, *side)
        vector_product(x, *side, affine=[x], up=side, gate="silu", **norm)
        vector_product(x, *side, affine=[x], angles=angles, **norm)
        if side is not codes:
            vector_products(x, [side] * 3, [zeros((2 * width,)) for _ in range(3)], angles=angles, turns=2, **norm)
            attended_product(zeros((width // 64, 1, 64)), keys, keys, *side)


def decoders(quick: bool) -> Programs:
    """The products and attention of a language model, which reads a prompt and then makes a token at a time."""
    for rows, width, dtype in itertools.product((1, 8, 512), (576,) if quick else (576, 4096), DTYPES):
        yield f"a decoder of width {width}, {rows} rows, {dtype}", partial(_decode, rows, width, dtype)
    for width, dtype in itertools.product((576,) if quick else (576, 768, 2048, 4096), DTYPES):
        yield f"a step of a decoder of width {width}, {dtype}", partial(_step, width, dtype)


def _published(name: str) -> None:
    import published_networks
    import torch

    module, x = published_networks.seeded(name)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        torch.onnx.export(
            module,
            x[:2],
            path := f"{folder}/model.onnx",
            input_names=["x"],
            opset_version=17,
            dynamo=False,
            dynamic_axes={"x": {0: "batch"}} if len(x) > 1 else None,
        )
        for dtype in DTYPES:
            pm.load_onnx(path, dtype).run(None, {"x": np.asarray(x)})


def published(quick: bool) -> Programs:
    if quick:
        return
    if missing := [name for name in ("timm", "torchvision", "transformers") if not importlib.util.find_spec(name)]:
        raise SystemExit(f"The published networks need {', '.join(missing)}. Install that, or name the other parts.")
    import published_networks

    yield from ((name, partial(_published, name)) for name in published_networks.NETWORKS)


PARTS = {
    "samples": samples,
    "networks": own_networks,
    "batches": large_batches,
    "layers": layers,
    "decoders": decoders,
    "published": published,
}


def collect(parts: Collection[str], quick: bool) -> dict[tuple[Any, ...], str]:
    with pm.Engine(dataclasses.replace(pm.devices()[0], kind="discrete")) as real, Collector(real) as engine:
        for part in parts:
            for program, run in PARTS[part](quick):
                engine.program = program
                run()
        return engine.signatures
