"""Convolutions, on every kernel that can run them."""

import dataclasses
import random

import numpy as np
import opinfo
import pytest
import torch

import helpers
import pumice as pm
from pumice.engine.ir.spec import FLOAT32, Spec
from pumice.engine.lowering.plan import make_plan
from pumice.ml.kernels import tiles, winograd, winograd_fused
from pumice.ml.ops.convolution import Conv2d
from pumice.ml.samples import Sample, draw, image

GEMM_SAMPLES = [
    Sample(pm.conv2d, image(2, 40, 9, 19), draw(24, 40, 3, 3), draw(24), padding=1),
    Sample(pm.conv2d, draw(2, 3, 11, 10), draw(5, 3, 3, 2), draw(5), (2, 3), (2, 1), (1, 2)),
    Sample(pm.conv1d, image(2, 48, 70), draw(16, 24, 3), None, 1, 1, 2, 2),
    Sample(pm.conv1d, image(1, 792, 37), draw(48, 264, 1), groups=3),
]
CORES = [("shared", "float32"), ("shared", "float64"), ("cooperative", "float16"), ("patch", "float16")]


def kernels_of(outcome):
    return {dispatch.kernel.name for launch in outcome.checker.launches for dispatch in launch.plan.dispatches}


@pytest.mark.parametrize(("core", "dtype"), [*CORES, ("direct", "float32")])
@pytest.mark.parametrize("sample", helpers.some(GEMM_SAMPLES, 2), ids=repr)
def test_every_gemm_kernel(sample, core, dtype):
    can_run = core != "patch" or sample is not GEMM_SAMPLES[1]  # which has a stride
    can_run &= dtype != "float16" or "cooperative_matrix" in pm.default_engine().device.features
    families = ["conv"] if core == "patch" else ["conv", "conv_weights"]
    with helpers.forced(*(f"{family}/{core}" for family in families if can_run)):
        outcome = helpers.check(sample, dtype)
    assert (f"gemm_{core}" in kernels_of(outcome)) == can_run


def usable_tiles():
    device = pm.default_engine().device
    product = tiles.GemmProblem(342, 24, 360, 1, 4, True, patches=tiles.Patches(2, 9, 19, 9, (2, 2)))
    every = [*tiles.FORWARD, *tiles.SHARED, *tiles.COOPERATIVE]
    for tile in [tile for tile in every if tiles.fits(tile, product, device)][:: 1 if helpers.FULL else 4]:
        yield pytest.param(tile, "float16" if tile.is_cooperative else "float32", id=str(tile))


@pytest.mark.parametrize(("tile", "dtype"), list(usable_tiles()))
def test_every_tile(tile, dtype, monkeypatch):
    """Forward with its depth split, on an output that no tile divides. PUMICE_TEST_FULL adds the gradients, and
    takes all tiles in place of each fourth."""
    rank = tiles.rank
    fits = lambda product: tile not in tiles.FORWARD or not product.by_pixels  # noqa: E731
    monkeypatch.setattr(
        tiles,
        "every",
        lambda product, device: [tiles.GemmTiling(tile, 4096)] if fits(product) else rank(product, device),
    )
    sample = Sample(
        pm.conv2d, image(2, 136, 9, 19, grad=helpers.FULL), draw(136, 136, 3, 3, grad=helpers.FULL), padding=1
    )
    # Forcing anything makes the lowering ask for every tiling, and only float32 has Winograd to keep away from.
    not_winograd = ["conv3x3/gemm", "conv3x3_weights/gemm"][: 1 + helpers.FULL] if dtype == "float32" else []
    with helpers.forced(f"conv/{tile.core}", *not_winograd):
        assert {tile.kernel, "gemm_finish"} <= kernels_of(helpers.check(sample, dtype))


@pytest.mark.needs
@pytest.mark.parametrize("fill", [0, 4096])
def test_a_patch_whose_last_slices_lie_past_the_channels(fill, engine, monkeypatch):
    tile = tiles.Tile("patch", 16, 16, 128, 16, 16, slices=8)
    if "cooperative_matrix" not in engine.device.features or tile.threads(engine.device) > engine.device.threads:
        pytest.skip("the device cannot run this tile")
    monkeypatch.setattr(tiles, "every", lambda product, device: [tiles.GemmTiling(tile, fill)])
    x, w = image(2, 136, 4, 19, grad=False), draw(20, 136, 2, 1, grad=False)
    with helpers.forced("conv/patch"):
        helpers.check(Sample(pm.conv2d, x, w, draw(20, grad=False), padding=(1, 0)), "float16")


@pytest.mark.parametrize("fill", [0, 64])
def test_rows_of_a_dilated_filter_that_meet_only_padding(fill, monkeypatch):
    tile = tiles.sliced("shared", 32, 32, 32, 4, 4, 2)
    monkeypatch.setattr(tiles, "every", lambda product, device: [tiles.GemmTiling(tile, fill)])
    x, w = image(2, 28, 13, 21, grad=False), draw(12, 28, 3, 2, grad=False)
    with helpers.forced("conv/shared"):
        helpers.check(Sample(pm.conv2d, x, w, draw(12, grad=False), (2, 1), ((19, 23), (1, 1)), (7, 1)))


@pytest.mark.parametrize("scratch", [winograd.MAX_SCRATCH, 100_000])
@pytest.mark.parametrize("padding", [0, (1, 2)])
def test_winograd(padding, scratch, monkeypatch):
    monkeypatch.setattr(winograd, "MAX_SCRATCH", scratch)
    sample = Sample(pm.conv2d, draw(3, 16, 17, 22), draw(20, 16, 3, 3), draw(20), padding=padding)
    with helpers.forced("conv3x3/winograd/staged", "conv3x3_weights/winograd"):
        launches = helpers.check(sample).checker.launches
    ends = "winograd_out", "winograd_weights"
    by_winograd = {one.plan.label for one in launches for d in one.plan.dispatches if d.kernel.name in ends}
    assert by_winograd == {"conv2d", "conv_transpose2d", "conv_weight_gradient"}


@pytest.mark.parametrize(
    "sample",
    [
        Sample(pm.conv2d, image(2, 24, 17, 35), draw(40, 24, 3, 3), draw(40), padding=(1, 2)),
        Sample(pm.conv2d, draw(3, 16, 18, 19), draw(20, 16, 3, 3, grad=False)),
    ],
    ids=repr,
)
def test_fused_winograd(sample, engine):
    with helpers.forced(helpers.winograd("fused")):
        launches = helpers.check(sample).checker.launches
    fused = {one.plan.label for one in launches if "winograd_fused" in helpers.kernels_of(one.plan)}
    widths = {"conv2d": sample.args[1].shape[1], "conv_transpose2d": sample.args[1].shape[0]}
    assert fused == {label for label, channels in widths.items() if winograd_fused.can_run(engine.device, channels)}


@pytest.mark.parametrize(("way", "dilation", "padding"), [("staged", (2, 3), (2, 1)), ("fused", (3, 2), (0, 4))])
def test_dilated_winograd(way, dilation, padding):
    sample = Sample(pm.conv2d, image(2, 16, 21, 22), draw(24, 16, 3, 3), draw(24), 1, padding, dilation)
    with helpers.forced(helpers.winograd(way), "conv3x3_weights/winograd"):
        launches = helpers.check(sample).checker.launches
    assert (
        sum(any("winograd" in name for name in helpers.kernels_of(one.plan)) for one in launches if one.semantics) == 3
    )


@pytest.mark.parametrize("start", [4, 5])
def test_fused_winograd_reads_a_view(start):
    values = np.random.default_rng(0).normal(size=(2, 19, 23, 24)).astype("float32")
    x = pm.matrix(values).permute(0, 3, 1, 2)[:, start : start + 16, 1:, :-2]
    w = pm.matrix(np.random.default_rng(1).normal(size=(16, 16, 3, 3)), "float32")
    with helpers.forced(helpers.winograd("fused")), helpers.checked():
        pm.conv2d(x, w, padding=1)


@pytest.mark.host
@pytest.mark.parametrize(
    ("vendor", "x", "columns", "variant"),
    [
        ("NVIDIA", (1, 128, 256, 256), 32, "winograd/fused"),
        ("NVIDIA", (1, 24, 300, 300), 24, "winograd/fused"),
        ("NVIDIA", (1, 36, 256, 256), 32, "winograd/staged"),
        ("NVIDIA", (32, 512, 7, 7), 512, "winograd/staged"),
        ("NVIDIA", (1, 64, 56, 56), 64, "gemm"),
        ("Intel", (1, 128, 256, 256), 32, "winograd/staged"),
    ],
)
def test_the_rule_for_3x3_convolutions(engine, vendor, x, columns, variant):
    limits = dataclasses.replace(engine.device.limits, shared_memory=32768)
    with pm.Engine(dataclasses.replace(engine.device, vendor=vendor, kind="discrete", units=132, limits=limits)) as gpu:
        gpu.tuning.timed.clear()
        specs = [Spec.dense(shape, FLOAT32, (0, 2, 3, 1)) for shape in (x, (columns, x[1], 3, 3))]
        assert make_plan(gpu, Conv2d((1, 1), ((1, 1), (1, 1)), (1, 1), 1), specs).choices[0].chosen == variant


@pytest.mark.parametrize(
    ("sample", "dtype"),
    [
        (Sample(pm.conv2d, image(2, 24, 9, 11), draw(3, 24, 3, 2), draw(3), 1, ((2, 0), (1, 3)), (1, 2)), "float32"),
        (Sample(pm.conv2d, draw(2, 3, 12, 13), draw(16, 3, 7, 7, grad=False), None, 2, 3), "float16"),
        (
            Sample(pm.conv_transpose2d, draw(1, 17, 4, 5), draw(17, 2, 3, 4), draw(2), (2, 3), 1, (1, 2), 1, (2, 2)),
            "float32",
        ),
        (Sample(pm.conv1d, image(2, 16, 40), draw(1, 16, 7), draw(1), padding=3), "float64"),
    ],
    ids=repr,
)
def test_few_output_channels_by_shares(sample, dtype):
    with helpers.forced("conv_thin/shares"):
        assert "thin" in kernels_of(helpers.check(sample, dtype))


@pytest.mark.parametrize("way", ["staged", "fused"])
def test_winograd_beside_zeros_is_within_its_bound(way):
    x = np.zeros((1, 16, 32, 32), "float32")
    x[..., 9, 9] = 1000.1
    w = pm.matrix(np.random.default_rng(0).normal(size=(16, 16, 3, 3)), "float32", requires_grad=True)
    with helpers.forced(helpers.winograd(way), "conv3x3_weights/winograd"), helpers.checked():
        pm.conv2d(pm.matrix(x), w, padding=1).backward(pm.matrix(np.roll(x, 2, 3)))


@pytest.mark.parametrize("run", ["1x1", "1x2", "1x4", "2x2", "2x4", "4x2", "4x4"])
def test_every_depthwise_run(run):
    sample = Sample(pm.conv2d, image(2, 8, 9, 11), draw(8, 1, 3, 3), draw(8), padding=1, groups=8)
    with helpers.forced(
        f"depthwise/{run}", f"depthwise_weights/{run}", engine=helpers.engine_like("discrete")
    ) as engine:
        outcome = helpers.check(sample, engine=engine)
    chosen = {
        choice.chosen
        for launch in outcome.checker.launches
        for choice in launch.plan.choices
        if choice.family in ("depthwise", "depthwise_weights")
    }
    assert chosen == {run}


def drawn_convolution(seed):
    pick = random.Random(seed)
    axes, transposed = pick.choice((1, 2)), pick.random() < 0.4
    groups = pick.choice((1, 1, 2, 3, 8))
    channels, columns = pick.choice([(1, 1), (1, 3), (2, 1), (5, 7), (8, 4), (16, 8), (3, 16)])
    kernel, stride, dilation = ([pick.randint(1, most) for _ in range(axes)] for most in (4, 3, 3))
    padding = [pick.randint(0, 3) for _ in range(axes)]
    sizes = [
        d * (k - 1) + 2 * p * transposed + pick.randint(1, 9) for d, k, p in zip(dilation, kernel, padding, strict=True)
    ]
    x = pick.choice((draw, image))(pick.randint(1, 3), groups * channels, *sizes)
    bias = pick.choice((None, draw(groups * columns)))
    if not transposed:
        w = pick.choice((draw, image))(groups * columns, channels, *kernel)
        return Sample(
            (pm.conv1d, pm.conv2d)[axes - 1], x, w, bias, tuple(stride), tuple(padding), tuple(dilation), groups
        )
    extra = tuple(pick.randrange(max(s, d)) for s, d in zip(stride, dilation, strict=True))
    function, w = (pm.conv_transpose1d, pm.conv_transpose2d)[axes - 1], draw(groups * channels, columns, *kernel)
    return Sample(function, x, w, bias, tuple(stride), tuple(padding), extra, groups, tuple(dilation))


@pytest.mark.parametrize(
    ("seed", "dtype"), [(seed, helpers.FLOATS[seed % 3]) for seed in range(240 if helpers.FULL else 15)]
)
def test_drawn_convolutions_match_pytorch(seed, dtype):
    helpers.check(drawn_convolution(seed), dtype, helpers.engine_like("discrete") if seed % 4 == 3 else None)


REPORTED = {
    "more than 65,535 channels": Sample(pm.conv1d, draw(1, 1, 3), draw(65537, 1, 3), padding=1),
    "an axis above 65,535": Sample(pm.conv1d, draw(1, 2, 70_001), draw(2, 2, 3), padding=1),
    "a depthwise axis above 65,535": Sample(pm.conv2d, draw(1, 2, 70_001, 1), draw(2, 1, 3, 1), groups=2),
    "a sum of more than 65,535 terms": Sample(
        pm.conv1d, draw(1, 1, 300_001, grad=False), draw(1, 1, 300_000, grad=False)
    ),
    "a product of more than 65,535 terms": Sample(pm.matmul, draw(2, 300_000), draw(300_000, 3)),
    "an unused tail": Sample(pm.conv1d, draw(1, 1, 11), draw(1, 1, 4), stride=4),
    "an unused tail of many channels": Sample(pm.conv1d, draw(1, 3, 11), draw(2, 3, 4), stride=4),
    "a stride larger than the kernel": Sample(pm.conv2d, image(1, 4, 9, 9), draw(4, 4, 1, 1), stride=3),
    "strided depthwise": Sample(pm.conv2d, draw(2, 24, 8, 8), draw(24, 1, 3, 3), None, 2, 1, 1, 24),
    "depthwise with stride unlike dilation": Sample(
        pm.conv2d, image(1, 4, 12, 13), draw(4, 1, 3, 3), None, (2, 3), 2, (3, 2), 4
    ),
    "a depthwise multiplier": Sample(pm.conv1d, image(2, 4, 13), draw(12, 1, 5), draw(12), groups=4),
    "5 and 7 channels a group": Sample(pm.conv_transpose2d, draw(1, 10, 4, 4), draw(10, 7, 3, 3), stride=2, groups=2),
    "output padding within the dilation": Sample(
        pm.conv_transpose2d, draw(1, 2, 4, 4), draw(2, 3, 3, 3), output_padding=1, dilation=2
    ),
    "3 to 6 channels": Sample(pm.conv_transpose1d, draw(1, 3, 7), draw(3, 6, 3), draw(6), padding=1),
}


@pytest.mark.parametrize("case", REPORTED)
def test_inputs_that_broke_other_engines(case):
    helpers.check(REPORTED[case])


def test_known_values():
    x, w = pm.matrix([[1.0, 2, 3, 4, 5]]), pm.ones((1, 1, 3))
    assert pm.conv1d(x, w).tolist() == [[6, 9, 12]]
    assert pm.conv1d(x, w, stride=2, padding=1).tolist() == [[3, 9, 9]]


VIEWS = {
    "an offset": lambda t: t[1:, 4:],
    "an odd offset": lambda t: t[1:, 3:-1],
    "steps": lambda t: t[::2, ::2],
    "reversed": lambda t: t[1:, 4:].flip((0, 1, 3)),
    "expanded": lambda t: t[:1, :1].expand(4, 8, -1, -1),
}


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("view", VIEWS)
def test_operands_that_are_views(view, kernel):
    def through_views(conv2d):
        return lambda x, w, bias: conv2d(VIEWS[view](x), w := VIEWS[view](w), bias[1::2][: w.shape[0]], padding=1)

    sample = Sample(through_views(pm.conv2d), image(3, 12, 5, 6), draw(5, 12, kernel, kernel), draw(9))
    helpers.check(sample, peer=through_views(helpers.peer_of(pm.conv2d)))


@pytest.mark.needs
@pytest.mark.parametrize(
    "dtypes", [("float16", "float32", "float16"), ("float32", "float16", "float64"), ("float16", "float16", "float32")]
)
def test_mixed_dtypes_promote(dtypes):
    x, w, bias = dtypes
    outcome = helpers.check(
        Sample(pm.conv2d, image(1, 8, 6, 6, dtype=x), draw(8, 8, 3, 3, dtype=w), draw(8, dtype=bias))
    )
    assert outcome.results[0].dtype == np.result_type(*dtypes)


@pytest.mark.needs
@pytest.mark.parametrize("core", ["direct", "shared", "cooperative", "patch"])
def test_float16_sums_in_float32(core):
    """In float16, a running sum of ones stops at 2,048."""
    can_run = core in ("direct", "shared") or "cooperative_matrix" in pm.default_engine().device.features
    with helpers.forced(*[f"conv/{core}"] * can_run):
        y = pm.conv2d(pm.ones((1, 1024, 3, 3), "float16"), pm.ones((8, 1024, 3, 3), "float16"))
        assert y.numpy().ravel().tolist() == [9216] * 8


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "linear"])
def test_pytorchs_own_samples(name):
    for case in helpers.some(opinfo.samples(f"nn.functional.{name}"), 4):
        case.check(getattr(pm, name))


@pytest.mark.host
@pytest.mark.parametrize("name", ["conv1d", "conv2d"])
def test_pytorchs_own_errors(name):
    for case in opinfo.errors(f"nn.functional.{name}"):
        if not any(getattr(arg, "is_complex", bool)() for arg in case.args):  # pm.matrix refuses those
            case.check_refused(getattr(pm, name))


@pytest.mark.peer
@pytest.mark.parametrize(
    ("channels", "columns", "groups", "stride", "padding", "dilation"),
    [(8, 12, 1, 1, 0, 1), (6, 9, 3, 2, 1, 1), (8, 8, 8, 1, 4, 2), (4, 8, 4, 3, 2, 1)],
)
def test_channels_last_conv1d_matches_mlx(channels, columns, groups, stride, padding, dilation):
    import mlx.core as mx

    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, "float32") for shape in ((2, 19, channels), (columns, 3, channels // groups)))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    ours = [pm.matrix(one, requires_grad=True) for one in (x, w)]
    y = pm.conv1d(*ours, channels_last=True, **options)
    y.backward(pm.matrix(seed := random.standard_normal(y.shape, "float32")))
    results, grads = mx.vjp(lambda x, w: mx.conv1d(x, w, **options), [mx.array(x), mx.array(w)], [mx.array(seed)])
    assert y._spec.is_contiguous
    for got, want in zip((y, *(one.grad for one in ours)), (*results, *grads), strict=True):
        helpers.assert_close(got, np.array(want))


@pytest.mark.parametrize("groups", [1, 4])
def test_tensors_above_128_mib(groups):
    """The stride skips most of the arithmetic, while the reads and the input's gradient span all of the memory."""
    random = np.random.default_rng(0)
    x = np.resize(random.standard_normal(1_000_003, "float32"), (1, 2100, 4096, 4)).transpose(0, 3, 1, 2)
    w = random.standard_normal((4, 4 // groups, 2, 2), "float32")
    ours = [pm.Matrix(pm.default_engine().upload(x, (0, 2, 3, 1))), pm.matrix(w)]
    theirs = [torch.tensor(one, requires_grad=True) for one in (x, w)]
    assert x.nbytes > 128 << 20
    for one in ours:
        one.requires_grad = True
    y, want = pm.conv2d(*ours, stride=4, groups=groups), torch.conv2d(*theirs, stride=4, groups=groups)
    y.backward(y.detach())
    want.backward(want.detach())
    helpers.assert_close(y, want)
    helpers.assert_close(ours[0].grad[..., ::7, :], theirs[0].grad[..., ::7, :])
    helpers.assert_close(ours[1].grad, theirs[1].grad, 1e-3)  # PyTorch's own sum is in float32 here


def test_a_large_weight_gradient_is_stored_in_order():
    sample = Sample(pm.conv2d, image(1, 170, 3, 3, grad=False), draw(173, 170, 3, 3), padding=1)
    with helpers.forced("conv/direct", "conv_weights/direct", engine=helpers.engine_like("discrete")) as engine:
        assert "gemm_finish" in kernels_of(helpers.check(sample, engine=engine))
