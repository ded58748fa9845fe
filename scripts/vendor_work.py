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
from pumice.engine.ir.spec import DType
from pumice.engine.lowering.plan import Plan
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.ml import load_contracts
from pumice.ml.ops.integer_products import integer_matmul
from pumice.ml.ops.quantized import quantized_linear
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


def _decode(rows: int, width: int, dtype: str) -> None:
    x, scales = pm.zeros((rows, width), dtype=dtype), pm.zeros((2 * width, width // 32), dtype=dtype)
    pm.linear(x, pm.zeros((2 * width, width), dtype=dtype))
    for bits in (4, 8):
        quantized_linear(x, pm.zeros((*scales.shape, 4 * bits), dtype="uint8"), scales, bits=bits)
    a, b, zero = (pm.zeros(shape, dtype="int8") for shape in ((rows, width), (width, 2 * width), ()))
    integer_matmul(a, b, zero, zero)
    q, k = (pm.zeros((1, 8, length, 64 if width < 2048 else 128), dtype=dtype) for length in (rows, 1024))
    pm.scaled_dot_product_attention(q, k, k, is_causal=rows > 8)


def decoders(quick: bool) -> Programs:
    """The products and attention of a language model, which reads a prompt and then makes a token at a time."""
    for rows, width, dtype in itertools.product((1, 8, 512), (576,) if quick else (576, 4096), DTYPES):
        yield f"a decoder of width {width}, {rows} rows, {dtype}", partial(_decode, rows, width, dtype)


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


PARTS = {"samples": samples, "networks": own_networks, "decoders": decoders, "published": published}


def collect(parts: Collection[str], quick: bool) -> dict[tuple[Any, ...], str]:
    with pm.Engine(dataclasses.replace(pm.devices()[0], kind="discrete")) as real, Collector(real) as engine:
        for part in parts:
            for program, run in PARTS[part](quick):
                engine.program = program
                run()
        return engine.signatures
