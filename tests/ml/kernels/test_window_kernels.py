"""What pooling, resizing and padding share: kernel variants, layouts, views, large tensors and few compiles."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_graphs import proto

import helpers
import pumice as pm
from pumice.engine.ir.spec import FLOAT32, Spec, channels_last
from pumice.engine.runtime import timing
from pumice.engine.runtime.engine import MAX_CONSTANTS
from pumice.ml.kernels import stencils
from pumice.ml.ops import pooling, resize
from pumice.ml.samples import Sample, draw, image

CALLS = {
    "avg": (pm.avg_pool2d, 3, 2, 1, True, False),
    "max": (pm.max_pool2d, 3, 2, 1),
    "bilinear": (pm.upsample2d, 2, "bilinear"),
    "bicubic": (pm.interpolate, (13, 17), None, "bicubic"),
    "pad": (pm.pad, (2, 1, 0, 3), "reflect"),
    "unshuffle": (pm.pixel_unshuffle, 2),
}
REPEATING = {
    **{name: CALLS[name] for name in ("avg", "max", "bilinear")},
    "avg 2": (pm.avg_pool2d, 2),
    "avg with gaps": (pm.avg_pool2d, (1, 2), 3),
    "min stride 1": (pm.min_pool2d, (2, 3), 1, 1),
    "max with gaps": (pm.max_pool2d, (2, 1), (3, 2), 0, 1, True),
    "adaptive": (pm.adaptive_avg_pool2d, (4, 6)),
    "nearest 2": (pm.upsample2d, 2),
    "nearest 3": (pm.upsample2d, 3),
    "nearest-exact half": (pm.interpolate, None, 0.5, "nearest-exact"),
    "bilinear 1.5": (pm.interpolate, None, 1.5, "bilinear"),
    "antialias": (pm.interpolate, None, 0.5, "bilinear", False, True),
    "bicubic across": (pm.interpolate, None, (1, 2), "bicubic"),
    "lanczos down": (pm.interpolate, None, (2, 1), "lanczos"),
}


def sample_of(call, x):
    return Sample(call[0], x, *call[1:])


def chosen(outcome):
    return [c for launch in outcome.checker.launches for c in launch.plan.choices if c.family == "window"]


def window_variant(name, kernel):
    """For `forced`. Padding and shuffling have no variants."""
    return [] if name in ("pad", "unshuffle") else [f"window/{kernel}"]


def check_stencil(name, x, dtype):
    with helpers.forced("window/stencil"):
        outcome = helpers.check(sample_of(REPEATING[name], x), dtype)
    assert [choice.chosen.partition("/")[0] for choice in chosen(outcome)] == ["stencil"] * 2


@pytest.mark.parametrize("name", REPEATING)
def test_stencil(name):
    inputs = [draw(2, 3, 12, 24), image(1, 4, 12, 18)]
    for x in inputs if helpers.FULL else [inputs[len(name) % 2]]:
        check_stencil(name, x, "float32")


@pytest.mark.parametrize(
    ("name", "x", "dtype"),
    [
        ("max", image(1, 8, 9, 11), "float16"),
        ("max", draw(1, 2, 9, 32), "float16"),
        ("bilinear", draw(1, 2, 7, 12), "float16"),
        ("avg", image(1, 2, 13, 11), "float16"),
        ("bilinear", image(1, 3, 7, 5), "float64"),
        ("max", draw(1, 2, 7, 9), "float32"),
    ],
)
def test_stencil_with_each_length_of_run(name, x, dtype):
    check_stencil(name, x, dtype)


STRIPS = [
    (draw(2, 3, 9, 16), (14, 22), "bilinear", "float32"),
    (draw(1, 2, 150, 1500), (61, 701), "area", "float32"),
    (draw(1, 70, 5, 8), (3, 6), "bilinear", "float16"),
    (image(2, 12, 31, 40), (47, 19), "nearest", "float32"),
]
if helpers.FULL:  # the same code with other numbers, which takes seconds to compile
    STRIPS += [
        (draw(2, 3, 30, 11), (7, 100), "nearest", "float32"),
        (draw(1, 2, 7, 1500), (3, 701), "lanczos", "float32"),
        *[
            (layout(2, 8, 140, 48), size, "bicubic", dtype)
            for layout in (draw, image)
            for size in ((233, 76), (51, 19))
            for dtype in ("float32", "float16")
        ],
    ]


@pytest.mark.parametrize(("x", "size", "mode", "dtype"), STRIPS)
def test_strips(x, size, mode, dtype):
    """With the least shared memory that a device may have, which the lowering must count as the shader does."""
    with helpers.forced("window/strips", engine=helpers.engine_like("discrete", shared_memory=16384)) as engine:
        outcome = helpers.check(Sample(pm.interpolate, x, size, mode=mode), dtype, engine)
    assert [choice.chosen.partition("/")[0] for choice in chosen(outcome)] == ["strips"] * 2


@pytest.mark.parametrize(("x", "size", "mode", "dtype"), [STRIPS[0], STRIPS[3]])
def test_strips_spread_an_infinity_no_further_than_its_taps(x, size, mode, dtype):
    def spoiled(shape):
        values = np.ones(shape, dtype)
        values[1, 2, 4, 7], values[0, 1, -1, 0] = np.inf, np.nan
        return pm.Matrix(engine.upload(values, channels_last(4) if shape[1] > 3 else None))

    engine = helpers.engine_like("discrete", shared_memory=16384)
    with helpers.forced("window/strips", engine=engine), helpers.checked():
        (x := spoiled(x.shape)).requires_grad = True
        y = pm.interpolate(x, size, mode=mode)
        y.backward(spoiled(y.shape))
    assert all(0 < (~np.isfinite(one.numpy())).sum() < 40 for one in (y, x.grad))


def test_tables_are_computed_once_and_only_the_latest_are_kept():
    def computed(call, *arguments):
        with helpers.checked() as checker:
            call(*arguments)
        return sum("taps" in helpers.kernels_of(launch.plan) for launch in checker.launches)

    engine = helpers.engine_like()
    x = pm.matrix(np.arange(35, dtype=np.float32).reshape(1, 1, 5, 7), engine=engine)
    captured = pm.capture(lambda x: pm.interpolate(x, (11, 13)))
    assert [computed(pm.interpolate, x.clone(), (11, 13)) for _ in range(2)] == [2, 0]
    assert computed(captured, x) == 0
    for width in range(100, 100 + 2 * MAX_CONSTANTS):
        pm.interpolate(x, (11, width))
    assert len(engine.nothing.storage.prepacked) == MAX_CONSTANTS
    engine.trim()
    assert [computed(call, x) for call in (captured, lambda x: pm.interpolate(x, (11, 13)))] == [0, 2]


def test_a_race_gives_the_kernels_their_tables():
    """With noise for its counts, a kernel would not end."""
    engine = helpers.engine_like()
    contract = resize.Resize((11,), "linear", ((5, 0, 11),), (1.0,), -0.75, True)
    engine.link([plan := engine.plan(contract, [Spec.dense((1, 1, 5), FLOAT32)])])
    with helpers.checked() as checker:
        timing.race(engine, [plan], 0)
    assert [helpers.kernels_of(launch.plan) for launch in checker.launches] == [["taps"]]


@pytest.mark.parametrize(
    ("x", "factor", "mode", "dtype"),
    [
        (draw(1, 3, 13, 72), 2, "bicubic", "float32"),
        (image(2, 8, 13, 11), (2, 1), "bicubic", "float16"),
        *[
            (layout(2, 8, 70, 48), factor, "lanczos", dtype)
            for layout in (draw, image)
            for factor in (2, 0.5)
            for dtype in ("float32", "float16")
            if helpers.FULL
        ],
    ],
)
def test_sliding(x, factor, mode, dtype):
    """With the least shared memory that a device may have, which the lowering must count as the shader does."""
    with helpers.forced("window/sliding", engine=helpers.engine_like("discrete", shared_memory=16384)) as engine:
        outcome = helpers.check(Sample(pm.interpolate, x, None, factor, mode), dtype, engine)
    assert [choice.chosen.partition("/")[0] for choice in chosen(outcome)] == ["sliding"] * 2


def test_every_variant_that_reads_tables():
    engine, sample = helpers.engine_like(kind="discrete"), Sample(pm.interpolate, draw(1, 1, 11, 9), (19, 13))
    variants = chosen(helpers.check(sample, engine=engine))[0].variants
    assert {variant.partition("/")[0] for variant in variants} == {"strips", "gather"}
    for variant in variants[1:]:
        with helpers.forced(f"window/{variant}", engine=engine):
            assert [choice.chosen for choice in chosen(helpers.check(sample, engine=engine))] == [variant] * 2


@pytest.mark.parametrize("layout", [draw, image])
@pytest.mark.parametrize("name", ["max", "bilinear"])
def test_stencils_of_a_gpu(name, layout):
    """They differ only in the numbers of their tiles, so a few stand for all unless the full suite is asked for."""
    engine, sample = helpers.engine_like(kind="discrete"), sample_of(CALLS[name], layout(1, 4, 10, 12))
    variants = sorted({v for choice in chosen(helpers.check(sample, engine=engine)) for v in choice.variants})
    for variant in helpers.some(variants, 1):
        with helpers.forced(f"window/{variant}", engine=engine):
            assert variant in [choice.chosen for choice in chosen(helpers.check(sample, engine=engine))]


def test_a_gpu_cuts_a_window_up_when_there_are_few_results():
    outcome = helpers.check(Sample(pm.max_pool2d, image(1, 4, 15, 15), 15), engine=helpers.engine_like(kind="discrete"))
    assert len(outcome.checker.launches[0].plan.dispatches) > 1


@pytest.mark.host
@pytest.mark.parametrize("transposed", [False, True])
def test_a_band_gives_the_whole_matrix_at_every_length(transposed):
    found = 0
    for n in (*range(3, 30), 101):
        maps = [pooling.AvgPool((3,), (s,), ((1, 1),), (1,), True, False).maps((1, n))[0] for s in (1, 2, 4)]
        for factor, kind in ((2, "cubic"), (1.5, "linear"), (0.5, "lanczos3"), (3, "lanczos3")):
            line, stretch = resize._axis(n, m := int(n * factor), factor, "bicubic", False, True)
            maps += resize.Resize((m,), kind, (line,), (stretch,), -0.75, kind != "lanczos3").maps((1, n))
        for axis in maps:
            if band := stencils._weights(axis, transposed):
                matrix, found = stencils._matrix(axis, transposed), found + 1
                np.testing.assert_allclose(band.matrix(*matrix.shape), matrix, rtol=0, atol=1e-15)
    assert found > 150


@pytest.mark.parametrize("name", CALLS)
def test_result_and_gradient_keep_the_inputs_layout(name):
    function, *args = CALLS[name]
    for order in ((0, 1, 2, 3), channels_last(4)):
        x = pm.Matrix(pm.default_engine().upload(np.ones((2, 4, 6, 8), np.float32), order))
        x.requires_grad = True
        with helpers.checked() as checker:
            y = function(x, *args)
            y.backward(pm.matrix(np.ones(y.shape, np.float32)))
        results = [launch.outputs[0].spec for launch in checker.launches if launch.plan.contract]
        assert [spec.is_in_order(order) for spec in results] == [True, True]


@pytest.mark.parametrize(
    ("name", "kernel"), [*((name, "gather") for name in CALLS), ("max", "stencil"), ("bilinear", "stencil")]
)
def test_views_as_input_and_as_gradient(name, kernel):
    function, *args = CALLS[name]

    def through_views(function):
        def call(x):
            y = function(x[1:, ..., 1:-1:2].flip((1, 3)).transpose(2, 3), *args)
            return y.flip((2,)).transpose(2, 3)

        return call

    with helpers.forced(*window_variant(name, kernel)):
        helpers.check(Sample(through_views(function), draw(2, 3, 8, 13)), peer=through_views(helpers.peer_of(function)))


@pytest.mark.parametrize(
    ("name", "kernel"), [("max", "stencil"), ("max", "gather"), ("bicubic", "gather"), ("pad", "")]
)
def test_tensors_beyond_the_binding_range(name, kernel):
    with helpers.forced(*window_variant(name, kernel), engine=helpers.engine_like(binding_range=1 << 20)) as engine:
        helpers.check(sample_of(CALLS[name], image(2, 4, 200, 190)), engine=engine)


def test_a_gpu_writes_a_large_gradient_of_global_pooling_in_turns():
    engine = pm.Engine(dataclasses.replace(pm.default_engine().device, kind="discrete", units=1))
    outcome = helpers.check(Sample(pm.adaptive_avg_pool2d, draw(3, 7, 60, 60), 1), engine=engine)
    spread = outcome.checker.launches[-1].plan.dispatches[0]
    assert spread.push_constants["share"] == 2 * engine.device.threads


def test_a_tensor_above_128_mib():
    values = np.random.default_rng(0).random((1, 4, 1030, 2048), np.float32)
    x = pm.matrix(values, requires_grad=True)
    large = pm.upsample2d(x, 2)
    assert large.size * 4 > 128 << 20
    y = pm.max_pool2d(large, 2)
    y.backward(x.detach())
    assert np.array_equal(y.numpy(), values)
    assert np.array_equal(x.grad.numpy(), values)


@pytest.mark.parametrize("name", ["avg", "max"])
def test_backward_leaves_nothing_of_a_reused_buffer(name):
    """Stride 3 with kernel 2 leaves elements that no window reads. The checker fills outputs with NaN first."""
    outcome = helpers.check(Sample(CALLS[name][0], draw(1, 2, 10, 10), 2, 3))
    assert not outcome.inputs[0].grad.numpy()[..., [2, 5, 8, 9]].any()


@pytest.mark.host
@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_new_sizes_seldom_need_new_kernels(kind):
    engine, kernels = helpers.engine_like(kind=kind), set()
    for side in range(100, 140):
        x = Spec.dense((2, 8, side, side + 3), FLOAT32, channels_last(4))
        for contract in (
            pooling.MaxPool((3, 3), (2, 2), ((1, 1), (1, 1)), (1, 1), False, False),
            pooling.AdaptiveAvgPool((37, 37)),
            resize.Resize((2 * side, 2 * side + 6), "linear", ((2, -1, 4),) * 2, (1.0, 1.0), -0.75, True),
            resize.Resize((224, 224), "cubic", ((side, 0, 224), (side + 3, 0, 224)), (1.0, 1.0), -0.75, True),
        ):
            kernels |= {dispatch.kernel for dispatch in engine.plan(contract, [x]).dispatches}
    assert len(kernels) <= 12


def test_captured_step_matches_pytorch():
    def network(module, x):
        y = module.interpolate(module.max_pool2d(module.pad(x, (1, 1, 1, 1), "reflect"), 2), (7, 9), mode="bilinear")
        return module.avg_pool2d(y * y, 2).sum()

    x = pm.matrix(np.zeros((1, 4, 6, 8), np.float32), requires_grad=True)

    @pm.capture
    def step():
        x.grad = None
        network(pm, x).backward()
        return x.grad

    for seed in range(2):
        theirs = torch.tensor(np.random.default_rng(seed).random(x.shape, np.float32), requires_grad=True)
        network(F, theirs).backward()
        x.detach().copy_(theirs.detach().numpy())
        helpers.assert_close(step(), theirs.grad)


@pytest.mark.parametrize(("factor", "channels_last"), [(9 / 8, True), (7 / 16, False)])
def test_strips_run_from_templates(factor, channels_last):
    turn = "Transpose <perm = [0, 3, 1, 2]>" if channels_last else "Identity"
    source = proto(
        f"""(float[1, ?, ?, ?] x) => (float[1, 4, ?, ?] y)
        {{ t = {turn} (x) y = Resize <mode = "linear"> (t, , scales) }}""",
        scales=np.float32([1, 1, factor, factor]),
    ).SerializeToString()
    with helpers.forced("window/strips", engine=helpers.engine_like("discrete")) as engine:
        model = pm.load_onnx(source, engine=engine)
        for height, width in ((48, 128), (64, 192), (80, 256), (112, 192), (96, 320), (144, 704)):
            x = np.random.default_rng(0).random((1, 4, height, width), np.float32)
            (y,) = model.run(None, {"x": x.transpose(0, 2, 3, 1).copy() if channels_last else x})
            helpers.assert_close(y, F.interpolate(torch.tensor(x).double(), None, factor, "bilinear"))
    assert 0 < sum(graph.is_dynamic for graph in model.graphs()) < 4
