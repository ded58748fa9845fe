"""Every contract's samples, forward and backward, are captured and called at several sizes, and must equal eager."""

import dataclasses

import numpy as np
import onnxruntime
import pytest
from onnx_graphs import proto

import helpers
import pumice as pm
from pumice.engine.hooks.context import context
from pumice.ml.samples import BadSample, Sample, draw
from pumice.tracing.selfcheck import dtypes_of

pytestmark = pytest.mark.host
FLOAT32 = np.dtype("float32")
# By how many steps each varying length grows in each call. The first call is recorded with fixed sizes.
GROWTH = (0, 2, 1, 3)


@pytest.fixture(autouse=True)
def strict_sizes(monkeypatch):
    """A recording that fails on symbolic sizes would otherwise fall back to fixed ones."""
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")


def operands(sample, added):
    """Seeded Matrices for the sample's Draws, with `added[n]` more elements along each axis of length n."""
    random, engine, made = np.random.default_rng(0), pm.default_engine(), []
    for one in sample.draws():
        grown = dataclasses.replace(one, shape=tuple(n + added.get(n, 0) for n in one.shape))
        made.append(x := pm.Matrix(engine.upload(grown.array(random, FLOAT32), one.order)))
        x.requires_grad = one.grad and x.dtype.kind == "f"
    return made


def call(sample, *inputs):
    given = list(inputs)
    args, kwargs = sample.arguments(lambda _: given.pop(0))
    result = sample.function(*args, **kwargs)
    results = [y for y in (result if isinstance(result, tuple | list) else [result]) if y is not None]
    if results and results[0].requires_grad:
        results[0].backward(pm.relu(results[0].detach()) + 0.5)
    return [y.detach() for y in results]


def outcome(function, sample, added):
    """The results, the inputs afterwards, and their gradients."""
    pm.manual_seed(0)
    inputs = operands(sample, added)
    return [x.numpy() for x in (*function(*inputs), *inputs, *(x.grad for x in inputs if x.grad is not None))]


def steps_of(sample):
    """For each length that may change, a step that keeps the call valid: 1, or more where it must stay divisible."""

    def is_valid(steps):
        try:
            for growth in GROWTH[1:]:
                with pm.no_grad():
                    call(sample, *operands(sample, {n: step * growth for n, step in steps.items()}))
                pm.default_engine().synchronize()
        except (ValueError, IndexError):
            return False
        return True

    draws = sample.draws()
    lengths = {n for one in draws for n in one.shape if n > 1}
    if sample.function.__module__.endswith("convolution"):  # the kernels have the weights' shape compiled in
        lengths -= set(draws[1].shape)
    if sample.function.__module__.endswith(("vector_products", "decoding")):  # a pass makes these, from fixed sizes
        lengths = {draws[1].shape[1]} if sample.function.__name__ == "attended_product" else set()  # but for the keys
    if is_valid(steps := dict.fromkeys(lengths, 1)):
        return steps
    steps = {}
    for n in sorted(lengths):
        steps |= next(({n: step} for step in (1, 2, n) if step <= 32 and is_valid(steps | {n: step})), {})
    return steps


def graphs_after(sample, growths, steps):
    """Compare the captured call with the eager one at each size. Returns whether each of its graphs is dynamic."""
    captured = pm.capture(lambda *inputs: call(sample, *inputs))
    for growth in growths:
        added = {n: step * growth for n, step in steps.items()}
        eager = outcome(lambda *inputs: call(sample, *inputs), sample, added)
        for got, want in zip(outcome(captured, sample, added), eager, strict=True):
            assert got.dtype == want.dtype
            helpers.assert_close(got, want)
    return [graph.is_dynamic for graph in captured.graphs()]


def can_be_captured(sample):
    """The size of nonzero's result depends on values."""
    return not isinstance(sample, BadSample) and sample.function.__name__ != "nonzero"


SAMPLES = [one for one in helpers.samples() if can_be_captured(one) and any(x.shape for x in one.draws())]


@pytest.mark.parametrize("sample", helpers.some(SAMPLES, 40), ids=repr)
def test_sample_at_changing_sizes(sample):
    if not all(map(helpers.present, dtypes_of(sample, FLOAT32))):
        pytest.skip("the device lacks a dtype of this sample")
    steps = steps_of(sample)
    assert any(graphs_after(sample, GROWTH, steps)) == bool(steps)


def same_padding(x):
    """For a window of 3 and a stride of 2, as TensorFlow and ONNX's SAME_UPPER pad."""
    return [(n % 2, 1) for n in x.shape[2:]]


X, IDS = draw(2, 4, 23, 27), draw(23, dtype="int64", low=0, high=3)
GENERAL = {
    "nearest": Sample(pm.upsample2d, X, 2),
    "bilinear with aligned corners": Sample(lambda x: pm.interpolate(x, None, 2, "bilinear", True), X),
    "a fixed size": Sample(lambda x: pm.interpolate(x, (61, 59), mode="bilinear"), X),
    "nearest to a fixed size": Sample(lambda x: pm.interpolate(x, (61, 59)), X),
    "another's size": Sample(lambda x: pm.interpolate(x[..., 9:, 9:], x.shape[2:]), X),
    "a multiple of its size": Sample(lambda x: pm.interpolate(x, [2 * n for n in x.shape[2:]], mode="bilinear"), X),
    "antialias": Sample(lambda x: pm.interpolate(x, (19, 22), mode="bilinear", antialias=True), X),
    "changing channels": Sample(lambda x: pm.upsample2d(pm.max_pool2d(x, 2), 2, "bilinear"), draw(2, 23, 6, 27)),
    "adaptive pooling": Sample(pm.adaptive_avg_pool2d, X, (11, 12)),
    "average with same padding": Sample(lambda x: pm.avg_pool2d(x, 3, 2, same_padding(x), False, False), X),
    "maximum with same padding": Sample(lambda x: pm.max_pool2d(x, 3, 2, same_padding(x)), X),
    "convolution with same padding": Sample(
        lambda x, w: pm.conv2d(x, w, None, 2, same_padding(x)), X, draw(5, 4, 3, 3)
    ),
    "padding to a multiple": Sample(lambda x: pm.pad(x, (0, -x.shape[3] % 8, 0, -x.shape[2] % 8), "reflect"), X),
    "embedding": Sample(lambda table, ids: pm.index_select(table, 0, ids), draw(4, 8), IDS),
    "cross entropy": Sample(pm.cross_entropy, draw(23, 4), IDS),
}


@pytest.mark.parametrize("name", GENERAL)
def test_one_recording_serves_many_sizes(name):
    """The first call has a fixed graph, and one more dynamic graph may be needed where the best kernel changes."""
    graphs = graphs_after(GENERAL[name], (0, 7, 1, 2, 3, 4, 5, 6), {23: 1, 27: 1})
    assert sorted(graphs) in ([False, True], [False, True, True])


@pytest.mark.parametrize("name", ["antialias", "another's size"])
def test_a_changing_scale_takes_as_few_recordings_with_a_gpus_kernels(name, monkeypatch):
    monkeypatch.setattr(context, "engine", helpers.engine_like("discrete"))
    test_one_recording_serves_many_sizes(name)


def test_an_onnx_pool_with_same_padding():
    graph = """(float[1, 2, H, W] x) => (float[1, 2, ?, ?] y)
        { y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER"> (x) }"""
    source = proto(graph).SerializeToString()
    ours, theirs = pm.load_onnx(source), onnxruntime.InferenceSession(source)
    for size in ((23, 27), (14, 33), (38, 17), (21, 16), (30, 30)):
        feeds = {"x": np.random.default_rng(0).random((1, 2, *size), np.float32)}
        helpers.assert_close(ours.run(None, feeds)[0], theirs.run(None, feeds)[0])
