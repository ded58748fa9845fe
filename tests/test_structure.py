"""Rules about the source as a whole: which way imports point, samples for every contract, and docstrings that run."""

import ast
import doctest
import importlib
from pathlib import Path

import numpy as np
import pytest

import helpers
import pumice as pm
from benchmarks.operator_cases import UNTIMED
from pumice.engine.ir.contract import CONTRACTS
from pumice.ml.samples import BadSample
from pumice.ml.transforms.tracer import MatrixTracer

pytestmark = pytest.mark.host
ROOT = Path(__file__).parent.parent
LAYERS = ("shaders", "engine", "ml")


def nodes(layer, kinds):
    for path in sorted((ROOT / layer).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, kinds):
                yield f"{path.relative_to(ROOT)}:{node.lineno}", node


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    allowed, wrong = ("version", *LAYERS[: LAYERS.index(layer) + 1]), []
    for place, node in nodes(layer, ast.Import | ast.ImportFrom):
        stem = f"{'pumice.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for top, below, *_ in (f"{stem}{alias.name}.".split(".") for alias in node.names):
            if top in LAYERS or (top == "pumice" and below not in allowed):
                wrong.append(place)
    assert not wrong


def test_the_engine_names_no_operator():
    """In a string, as a key of CONTRACTS or to compare a contract's name with."""
    uses = [
        (place, part.value)
        for place, node in nodes("engine", ast.Compare | ast.Subscript | ast.Match | ast.Call)
        if any(word in ast.unparse(getattr(node, "func", node)) for word in ("CONTRACTS", "contract", ".label"))
        for part in ast.walk(node)
        if isinstance(part, ast.Constant)
    ]
    assert uses and not [(place, value) for place, value in uses if value in CONTRACTS]
    assert not [name for name, contract in CONTRACTS.items() if not contract.__module__.startswith("pumice.ml.")]


def test_every_public_operator_has_a_benchmark():
    assert not UNTIMED


def reached_by(sample):
    random, float32 = np.random.default_rng(0), np.dtype("float32")

    def make(one):
        array = one.array(random, float32)
        return pm.matrix(array, requires_grad=one.grad and array.dtype.kind == "f")

    args, kwargs = sample.arguments(make)
    try:
        with MatrixTracer().active() as recorded:
            result = sample.function(*args, **kwargs)
            first = result[0] if isinstance(result, tuple | list) else result
            if first is not None and first.requires_grad:
                first.backward(first.detach())
    except pm.CaptureError:  # the size of its result depends on values, so it must run
        return {launch.plan.label for launch in helpers.check(sample).checker.launches}
    return {dispatch.contract.name for dispatch in recorded.nodes}


@pytest.mark.needs
def test_every_contract_with_a_reference_is_reached_by_a_sample():
    reached = set().union(*(reached_by(sample) for sample in helpers.samples() if not isinstance(sample, BadSample)))
    assert [
        name for name, contract in CONTRACTS.items() if hasattr(contract, "reference") and name not in reached
    ] == []


def modules_with_examples():
    paths = [path for folder in (*LAYERS, "pumice") for path in sorted((ROOT / folder).rglob("*.py"))]
    parts = (path.relative_to(ROOT).with_suffix("").parts for path in paths if ">>> " in path.read_text("utf-8"))
    return sorted(
        {".".join(["pumice", *(name for name in names if name not in ("pumice", "__init__"))]) for names in parts}
    )


@pytest.mark.parametrize("name", modules_with_examples())
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(importlib.import_module(name), globs={"pm": pm, "np": np}, verbose=False)
    assert results.attempted and not results.failed
