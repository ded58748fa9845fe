"""The depthwise kernels that slide down the rows, and the layout that a depthwise convolution gives."""

import random

import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.engine.ir.spec import FLOAT16, FLOAT32, Spec, channels_last
from pumice.ml.ops.convolution import Conv2d, DepthwiseGradients, WeightGradient
from pumice.ml.samples import Sample, draw, image
from pumice.tracing.selfcheck import run_fused


def depthwise(x, kernel, stride=1, padding=0, dilation=1, multiplier=1):
    channels, function = x.shape[1], (pm.conv1d, pm.conv2d)[len(kernel) - 1]
    w, bias = draw(channels * multiplier, 1, *kernel), draw(channels * multiplier)
    return Sample(function, x, w, bias, stride, padding, dilation, channels)


def kernels_of(checker):
    """Those of the convolutions and their gradients, less the reductions."""
    plans = [launch.plan for launch in checker.launches if launch.plan.contract]
    return [name for plan in plans for name in helpers.kernels_of(plan) if name.startswith("depthwise")]


def check_sliding(sample, dtype, engine):
    """With one channel out for each in, one kernel gives both gradients."""
    x, w = sample.args[:2]
    at_once = x.shape[1] == w.shape[0]
    gradient = "depthwise_gradients" if at_once else "depthwise_weights"
    with helpers.forced("depthwise/sliding", f"{gradient}/sliding", engine=engine):
        outcome = helpers.check(sample, dtype, engine)
    assert kernels_of(outcome.checker) == ["depthwise_sliding"] * (2 if at_once else 3)


SAMPLES = {
    "plain": (depthwise(draw(2, 3, 19, 16), (3, 3), padding=1), "float32"),
    "plain, runs of 8": (depthwise(draw(1, 2, 11, 32), (3, 3), 2, 1), "float16"),
    "plain, odd, with a multiplier": (depthwise(draw(1, 2, 9, 7), (2, 3), (3, 1), (3, 0), multiplier=2), "float16"),
    "plain, 1-D": (depthwise(draw(5, 2, 24), (4,), 1, 5, 3), "float32"),
    "channels-last, far ahead": (depthwise(image(1, 4, 29, 7), (3, 3), padding=1), "float16"),
}
if helpers.FULL:  # the same code with other numbers, which takes seconds to compile
    SAMPLES |= {
        "plain, dilated": (depthwise(draw(1, 2, 9, 10), (2, 2), 1, 2, (3, 2)), "float64"),
        "plain, 7x7": (depthwise(draw(2, 2, 70, 16), (7, 7), padding=3), "float16"),
        "channels-last": (depthwise(image(1, 4, 9, 7), (3, 3), padding=1), "float32"),
        "channels-last, stride 2": (depthwise(image(2, 8, 9, 7), (3, 2), 2), "float16"),
        "channels-last, large": (depthwise(image(1, 2, 11, 6), (5, 2), padding=2), "float32"),
        "channels-last, 1-D": (depthwise(image(3, 6, 13), (2,)), "float32"),
    }


@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name, (_, dtype) in SAMPLES.items()])
def test_sliding_as_on_a_gpu(name, dtype):
    check_sliding(SAMPLES[name][0], dtype, helpers.engine_like("discrete"))


@pytest.mark.parametrize(
    ("seed", "dtype"), [(seed, helpers.FLOATS[seed % 3]) for seed in (range(120) if helpers.FULL else [2])]
)
def test_drawn_plain_convolutions_match_pytorch(seed, dtype):
    pick = random.Random(seed)
    axes = pick.choice((1, 2, 2))
    kernel, stride, dilation = (tuple(pick.randint(1, most) for _ in range(axes)) for most in (4, 3, 3))
    sizes = [d * (k - 1) + pick.randint(2, 9) for d, k in zip(dilation, kernel, strict=True)]
    sizes[-1] += -sizes[-1] % pick.choice((1, 8))
    x = draw(pick.randint(1, 3), pick.randint(2, 5), *sizes)
    sample = depthwise(x, kernel, stride, tuple(pick.randint(0, 4) for _ in sizes), dilation, pick.randint(1, 3))
    helpers.check(sample, dtype, helpers.engine_like("discrete") if seed % 2 else None)


@pytest.mark.parametrize(
    ("sample", "variant", "dtype"),
    [
        (Sample(pm.conv2d, image(2, 10, 9, 11), draw(10, 1, 7, 7), draw(10), 1, 3, 1, 10), "depthwise", "float32"),
        (Sample(pm.conv2d, image(1, 8, 9, 21), draw(8, 1, 5, 5), None, 2, 2, (3, 1), 8), "depthwise", "float16"),
        (
            Sample(pm.conv2d, image(1, 4, 9, 15), draw(4, 1, 13, 13, grad=False), None, 1, 6, 1, 4),
            "conv_groups",
            "float32",
        ),
        (Sample(pm.conv2d, image(2, 24, 6, 7), draw(12, 8, 3, 3), draw(12), 1, 1, 1, 3), "conv_groups", "float16"),
        (Sample(pm.conv2d, image(1, 8, 9, 9), draw(8, 4, 3, 3), None, 2, 3, 3, 2), "conv_groups", "float64"),
        (depthwise(image(2, 12, 9, 21), (3, 5), 1, 3, (2, 3)), "depthwise", "float32"),
    ],
    ids=repr,
)
def test_large_filters_and_narrow_groups_by_rows(sample, variant, dtype):
    with helpers.forced(f"{variant}/rows", engine=helpers.engine_like("discrete")) as engine:
        launches = helpers.check(sample, dtype, engine).checker.launches
    assert helpers.kernels_of(next(one.plan for one in launches if one.semantics)) == ["depthwise_rows"]


@pytest.mark.parametrize("layout", [draw, image])
def test_sliding_applies_an_epilogue(layout):
    with helpers.forced("depthwise/sliding") as engine:
        checker = run_fused(depthwise(layout(2, 4, 5, 8), (2, 2)), FLOAT32, engine)
    helpers.assert_no_findings(checker)
    assert kernels_of(checker) == ["depthwise_sliding"] and "relu" in checker.launches[-1].plan.label


def test_plain_operands_that_are_views():
    def through_views(conv2d):
        return lambda x, w: conv2d(x[1:, ::2, 1:, 1:].flip((2,)), w.flip((0, 3)), groups=2).flip((3,))

    sample = Sample(through_views(pm.conv2d), draw(3, 4, 6, 9), draw(2, 1, 2, 2))
    outcome = helpers.check(sample, peer=through_views(helpers.peer_of(pm.conv2d)))
    assert kernels_of(outcome.checker) == ["depthwise_sliding"] * 3


def test_plain_tensors_beyond_the_binding_range():
    check_sliding(
        depthwise(draw(2, 2, 300, 240), (2, 1)), "float32", helpers.engine_like(binding_range=1 << 20, bindings=12)
    )


@pytest.mark.host
@pytest.mark.parametrize(
    ("order", "weight", "groups", "plain"),
    [
        (None, (8, 1, 3, 3), 8, True),
        (None, (24, 1, 7, 7), 8, True),
        (channels_last(4), (8, 1, 3, 3), 8, False),
        (None, (8, 2, 3, 3), 4, False),
        (None, (8, 1, 13, 13), 8, False),
    ],
)
def test_only_a_depthwise_result_keeps_a_plain_layout(order, weight, groups, plain):
    x, w = Spec.dense((2, 8, 16, 16), FLOAT32, order), Spec.dense(weight, FLOAT32)
    y = Conv2d((1, 1), ((1, 1), (1, 1)), (1, 1), groups).infer(x, w)
    assert y.is_in_order(range(4) if plain else channels_last(4))


@pytest.mark.host
@pytest.mark.parametrize("order", [None, channels_last(4)])
def test_large_images_slide_with_no_copy_and_few_kernels(order):
    engine, window, kernels = helpers.engine_like("discrete"), ((1, 1), ((1, 1), (1, 1)), (1, 1), 64), set()
    for side in range(256, 400, 8):
        x = Spec.dense((2, 64, side + 1, side), FLOAT32, order)
        forward = engine.plan(Conv2d(*window), [x, Spec.dense((64, 1, 3, 3), FLOAT32)])
        weights = engine.plan(WeightGradient(*window, (3, 3), "float32", (0, 1, 2, 3)), [x, x])
        assert len(forward.dispatches) == 1
        kernels |= {forward.dispatches[0].kernel, weights.dispatches[0].kernel}
    assert sorted(kernel.name for kernel in kernels) == ["depthwise_sliding"] * 2


@pytest.mark.host
@pytest.mark.parametrize("order", [None, channels_last(4)])
def test_a_large_backward_pass_reads_the_gradient_once(order):
    x, w = Spec.dense((8, 64, 200, 200), FLOAT32, order), Spec.dense((64, 1, 3, 3), FLOAT32)
    plan = helpers.engine_like("discrete").plan(DepthwiseGradients((1, 1), ((1, 1), (1, 1)), (1, 1), 64), [x, w, x])
    assert helpers.kernels_of(plan) == ["depthwise_sliding", "reduce"]


@pytest.mark.host
def test_gradients_of_another_convolution_are_refused():
    x, w = Spec.dense((1, 4, 8), FLOAT32), Spec.dense((4, 1, 3), FLOAT32)
    with pytest.raises(ValueError, match=r"grad \(1, 4, 8\).*do not belong to one convolution"):
        DepthwiseGradients((1,), ((0, 0),), (1,), 4).infer(x, w, x)


@pytest.mark.parametrize(
    ("x", "kernels"),
    [
        (image(1, 40, 7, 7), ["depthwise_weights"]),
        (image(1, 22, 20, 21), ["depthwise_weights"]),
        (image(3, 22, 30, 29), ["depthwise_weights", "reduce"]),
    ],
)
def test_a_small_weight_gradient_is_one_dispatch(x, kernels):
    runs = "depthwise_gradients/apart", "depthwise/1x2", "depthwise_weights/1x4"
    with helpers.forced(*runs, engine=helpers.engine_like("discrete")) as engine:
        outcome = helpers.check(depthwise(x, (3, 2), padding=1), engine=engine)
    (plan,) = (launch.plan for launch in outcome.checker.launches if launch.plan.label == "depthwise_gradients")
    assert helpers.kernels_of(plan) == ["depthwise", *kernels]


@pytest.mark.parametrize(("before", "label"), [(pm.relu, "conv_transpose2d+"), (lambda x: x, "depthwise_gradients")])
def test_a_capture_keeps_the_gradients_apart_only_to_fuse_the_next_step(before, label):
    x, w = (pm.matrix(np.ones(shape, np.float32), requires_grad=True) for shape in ((1, 2, 3, 4), (2, 1, 2, 2)))

    @pm.capture
    def step():
        y = pm.conv2d(before(x), w, groups=2)
        y.backward(y.detach())
        return x.grad, w.grad

    with helpers.checked() as checker:
        dx, dw = step()
    assert any(launch.plan.label.startswith(label) for launch in checker.launches)
    assert dx.tolist()[0][1] == [[4, 8, 8, 4], [8, 16, 16, 8], [4, 8, 8, 4]] and (dw.numpy() == 24).all()


@pytest.mark.needs
def test_float16_sums_in_float32():
    """In float16, 2,048 + 1 is 2,048."""
    x = pm.matrix(np.broadcast_to(np.array([2048, 1, 1, 1, 1, -2048], FLOAT16)[:, None], (1, 2, 6, 8)).copy())
    assert pm.conv2d(x, pm.ones((2, 1, 6, 1), FLOAT16), groups=2).numpy().ravel().tolist() == [4] * 16
