import itertools
import random

import numpy as np
import opinfo
import pytest
import torch
import torch.nn.functional as F

import helpers
import pumice as pm
from pumice.engine.ir.spec import FLOAT32, Spec
from pumice.ml.operator import apply
from pumice.ml.ops import pooling
from pumice.ml.samples import Sample, draw, image

POOLS = (pm.avg_pool2d, pm.max_pool2d, pm.min_pool2d)


def drawn(seed):
    r = random.Random(seed)
    spatial, kind = r.choice((1, 2, 2)), ("avg", "max", "min", "adaptive_avg")[seed % 4]
    function = getattr(pm, f"{kind}_pool{spatial}d")
    kernel, stride = ([r.randint(1, most) for _ in range(spatial)] for most in (5, 4))
    dilation = [1 if kind == "avg" else r.randint(1, 3) for _ in range(spatial)]
    sizes = [(k - 1) * d + 1 + r.randint(0, 12) for k, d in zip(kernel, dilation, strict=True)]
    batch = r.choice(((), (1,), (2,)))
    x = (r.choice((draw, image)) if batch else draw)(*batch, r.choice((1, 3, 4, 8)), *sizes)
    if kind == "adaptive_avg":
        return Sample(function, x, tuple(r.randint(1, 20) for _ in sizes))
    options = {"count_include_pad": r.random() < 0.5} if kind == "avg" else {"dilation": tuple(dilation)}
    padding = tuple(r.randint(0, k // 2) for k in kernel)
    return Sample(function, x, tuple(kernel), tuple(stride), padding, ceil_mode=r.random() < 0.5, **options)


@pytest.mark.parametrize("seed", helpers.some(range(240), 16))
def test_drawn_geometry_matches_pytorch(seed):
    helpers.check(drawn(seed))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("seed", helpers.some(range(240, 300), 3))
def test_drawn_geometry_in_other_dtypes(seed, dtype):
    helpers.check(drawn(seed), dtype)


@pytest.mark.host
def test_output_sizes_and_refusals_are_pytorchs():
    for n, k, s, d, ceil in itertools.product(range(1, 9), range(1, 5), range(1, 5), (1, 2), (False, True)):
        for p in range(k // 2 + 1):
            contract = pooling.MaxPool((1, k), (1, s), ((0, 0), (p, p)), (1, d), ceil, False)
            try:
                wanted = F.max_pool2d(torch.zeros(1, 1, n), (1, k), (1, s), (0, p), (1, d), ceil).shape[-1]
            except RuntimeError:
                with pytest.raises(ValueError, match=rf"{p} \+ {n} \+ {p} = {n + 2 * p}"):
                    contract.windows((1, 1, n))
            else:
                assert contract.windows((1, 1, n))[1].outputs == wanted


@pytest.mark.parametrize("pool", POOLS)
def test_ceil_mode_starts_no_window_past_the_end(pool):
    assert helpers.check(Sample(pool, draw(1, 1, 4, 6), 1, 2, ceil_mode=True)).results[0].shape == (1, 1, 2, 3)


@pytest.mark.parametrize("pool", POOLS)
def test_each_axis_has_its_own_kernel_stride_and_padding(pool):
    helpers.check(Sample(pool, draw(2, 3, 11, 13), (2, 5), (3, 2), (0, 2)))


@pytest.mark.parametrize("kernel", ["window/gather", "window/stencil"])
@pytest.mark.parametrize(("pool", "worst"), [(pm.max_pool2d, -np.inf), (pm.min_pool2d, np.inf)])
def test_infinite_windows_nan_and_ties_give_the_gradient_where_pytorch_does(pool, worst, kernel):
    with helpers.forced(kernel):
        for values in ((worst,), (worst, 1, np.nan, worst, worst, -worst, 1, np.nan, 0, 0, 0), (1,)):
            for grad in (True, False):
                helpers.check(Sample(pool, draw(1, 2, 7, 8, values=values, grad=grad), 3, 2, 1))


@pytest.mark.parametrize("dtype", ["float16"])
@pytest.mark.parametrize(
    "sample",
    [
        Sample(pm.avg_pool2d, draw(1, 2, 256, 256, low=200, high=60_000), 256),
        Sample(pm.adaptive_avg_pool2d, draw(1, 2, 256, 256, low=200, high=60_000), 1),
        Sample(pm.adaptive_avg_pool2d, draw(1, 2, 256, 256, low=200, high=60_000), (1, 2)),
    ],
    ids=repr,
)
def test_half_precision_average_does_not_overflow(sample, dtype):
    assert np.isfinite(helpers.check(sample, dtype).results[0].numpy()).all()


@pytest.mark.parametrize(
    "sample",
    [
        Sample(pm.avg_pool1d, draw(1, 2, 70_003, low=0), 70_000, 1, 2),
        Sample(pm.max_pool2d, image(1, 2, 300, 260), (299, 260), 1),
        Sample(pm.min_pool1d, draw(1, 2, 70_001, values=(3, 1, 1, 2)), 70_000, 1),
        Sample(pm.max_pool1d, draw(1, 1, 5000, values=(np.nan, *[1] * 2100)), 4999, 1),
        Sample(pm.adaptive_avg_pool1d, draw(1, 2, 140_001, low=0), 2),
        Sample(pm.adaptive_avg_pool1d, draw(1, 2, 2), 140_001),
        Sample(pm.adaptive_avg_pool1d, draw(1, 2, 70_001), 66_001),
        Sample(pm.max_pool2d, draw(1, 1, 140_000, 2), 2),
        Sample(pm.avg_pool2d, draw(1, 65_537, 2, 2), 2),
    ],
    ids=repr,
)
def test_long_axes_and_windows(sample):
    helpers.check(sample)


@pytest.mark.parametrize("pool", [pm.avg_pool1d, pm.max_pool1d])
def test_long_overlapping_windows_carry_on_across_dispatches(pool):
    """So many results that each has one part, and more terms than one dispatch takes, both ways."""
    x = torch.rand(1, 2, 4400, dtype=torch.float64).float().double().requires_grad_()
    ours = pm.matrix(x.detach().numpy(), "float32", requires_grad=True)
    wanted, got = getattr(F, pool.__name__)(x, 2200, 1), pool(ours, 2200, 1)
    wanted.sum().backward()
    got.sum().backward()
    helpers.assert_close(got, wanted)
    helpers.assert_close(ours.grad, x.grad)


@pytest.mark.host
@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_scratch_memory_does_not_grow_with_the_window(kind):
    engine = helpers.engine_like(kind=kind)
    x = Spec.dense((1, 4, 2048, 2048), FLOAT32)
    for side in (64, 256, 1024):
        plan = engine.plan(pooling.AvgPool((side, side), (4, 4), ((0, 0), (0, 0)), (1, 1), False, True), [x])
        assert sum(extra.extent for extra in plan.extras) <= max(plan.outputs[0].extent, 8 << 20)


def test_max_pool_keeps_at_most_a_byte_for_each_output():
    x = pm.matrix(np.zeros((1, 1, 20, 20), np.float32), requires_grad=True)
    for side, dtypes in ((3, ["float32", "uint8"]), (16, ["float32"])):
        with helpers.checked() as checker:
            pm.max_pool2d(x, side, 1)
        assert [view.dtype.name for view in checker.launches[0].outputs] == dtypes


@pytest.mark.parametrize("padding", [((0, 1), (2, 0)), ((4, 0), (1, 5))])
def test_uneven_padding_is_padding_first(padding):
    amounts = (*padding[1], *padding[0])
    for pool, peer, fill in ((pm.avg_pool2d, F.avg_pool2d, 0), (pm.max_pool2d, F.max_pool2d, -np.inf)):
        sample = Sample(pool, draw(2, 3, 7, 6), 3, 2, padding)
        helpers.check(sample, peer=lambda x, k, s, _, peer=peer, fill=fill: peer(F.pad(x, amounts, value=fill), k, s))


@pytest.mark.parametrize("include", [True, False])
def test_dilated_average_is_a_dilated_convolution(include):
    def pool(x):
        return apply(pooling.AvgPool((3, 2), (1, 3), ((2, 1), (0, 3)), (2, 3), False, include), x)

    def peer(x):
        total, count = (
            F.conv2d(F.pad(t, (0, 3, 2, 1)), x.new_ones(1, 1, 3, 2), stride=(1, 3), dilation=(2, 3))
            for t in (x, torch.ones_like(x))
        )
        return total / (6 if include else count)

    helpers.check(Sample(pool, draw(2, 1, 8, 10)), peer=peer)


def _with_indices(pool):
    def call(x, *args, return_indices=False, **kwargs):
        y = pool(x, *args, **kwargs)
        if not return_indices:
            return y
        kernel = np.broadcast_to(kwargs.pop("kernel_size"), int(pool.__name__[-2])).tolist()
        return y, pooling.max_pool_indices(x, kernel, **kwargs)

    return call


@pytest.mark.host
@pytest.mark.parametrize("spatial", "12")
@pytest.mark.parametrize("kind", ["avg", "max", "adaptive_avg"])
def test_pytorchs_own_inputs(kind, spatial):
    name = f"{kind}_pool{spatial}d"
    function = _with_indices(getattr(pm, name)) if kind == "max" else getattr(pm, name)
    # Pumice has no divisor_override, which is the seventh argument.
    cases = [c for c in opinfo.samples(f"nn.functional.{name}") if len(c.args) < 7 or not c.args[6]]
    for case in helpers.some(cases, 4):
        case.args = case.args[:6]
        case.check(function)
    for case in opinfo.errors(f"nn.functional.{name}"):
        # PyTorch refuses a tensor with no channels; here the result is empty.
        has_channels = case.input.ndim <= int(spatial) or case.input.shape[-1 - int(spatial)]
        if has_channels and "divisor_override" not in case.kwargs:
            case.check_refused(function)
