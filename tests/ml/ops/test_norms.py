"""Norms, softmax and losses on drawn shapes, on hard values, and on PyTorch's own inputs."""

import random

import numpy as np
import opinfo
import pytest
import torch
from peers.activations import hardsigmoid

import helpers
import pumice as pm
from pumice.ml.samples import Draw, Sample, draw, image


def drawn_call(seed):
    pick = random.Random(seed)
    shape = tuple(pick.choice((2, 3, 4, 8, 13)) for _ in range(pick.randint(2, 4)))
    shape = (*shape[:-1], shape[-1] + 4)  # with two values, the gradient is zero but for rounding
    x, channels = Draw(shape, order=tuple(pick.sample(range(len(shape)), len(shape)))), shape[1]

    def maybe(*sizes):
        return draw(*sizes) if pick.random() < 0.7 else None

    running = draw(channels, grad=False), draw(channels, low=0.5, grad=False)
    reduction, axis = pick.choice(("mean", "sum", "none")), pick.randrange(-len(shape), len(shape))
    kind = seed % 7
    if kind == 0:
        return Sample(pm.batch_norm, x, *running, maybe(channels), maybe(channels), pick.random() < 0.7, 0.3, 1e-2)
    if kind == 1:
        return Sample(pm.instance_norm, Draw((*shape, 3)), *running, maybe(channels), maybe(channels), seed % 3 > 0)
    if kind == 2:
        groups = pick.choice([n for n in range(1, channels + 1) if channels % n == 0])
        return Sample(pm.group_norm, image(*shape, 3), groups, draw(channels), maybe(channels))
    if kind == 3:
        return Sample(pm.layer_norm, x, shape[axis:], maybe(*shape[axis:]), maybe(*shape[axis:]))
    if kind == 4:
        return Sample(pick.choice((pm.softmax, pm.log_softmax)), x, axis)
    if kind == 5:
        return Sample(pick.choice((pm.mse_loss, pm.l1_loss)), x, Draw(shape), reduction=reduction)
    weight = pick.choice((None, draw(channels, low=0.1, grad=False)))
    settings = {"reduction": reduction, "label_smoothing": pick.choice((0.0, 0.2))}
    if seed % 2:
        return Sample(pm.cross_entropy, x, Draw(shape, low=0, high=1), weight, **settings)
    classes = Draw((shape[0], *shape[2:]), "int64", -1, channels - 1)
    return Sample(pm.cross_entropy, x, classes, weight, ignore_index=-1, **settings)


@pytest.mark.host
@pytest.mark.parametrize("sample", [drawn_call(seed) for seed in range(140 if helpers.FULL else 14)], ids=repr)
def test_drawn_call_matches_pytorch(sample):
    helpers.check(sample)


@pytest.mark.parametrize("variant", ["reduce/tree", "reduce/serial"])
@pytest.mark.parametrize("layout", [draw, image])
def test_batch_norm_sums_more_than_65535_terms(layout, variant):
    with helpers.forced(variant):
        helpers.check(Sample(pm.batch_norm, layout(2, 4, 190, 190), None, None, draw(4), draw(4), True))


@pytest.mark.host
def test_views_and_operands_beyond_one_binding():
    engine = helpers.engine_like(binding_range=1 << 20)
    helpers.check(Sample(pm.batch_norm, image(2, 4, 190, 190), None, None, draw(4), draw(4), True), engine=engine)
    classes = draw(2, dtype="int64", low=0, high=139_999)
    helpers.check(Sample(pm.cross_entropy, draw(2, 140_000), classes), engine=engine)

    def of_views(layer_norm, flip):
        return lambda x, w: layer_norm(flip(x[1:, ::2], (1,)), (7,), flip(w[1:], (0,)))

    sample = Sample(of_views(pm.layer_norm, pm.Matrix.flip), draw(4, 13), draw(8))
    helpers.check(sample, peer=of_views(torch.nn.functional.layer_norm, torch.flip))


@pytest.mark.parametrize("first", [1e4, 0], ids=["plain", "first is far off"])
def test_statistics_hold_when_the_mean_is_large_beside_the_spread(first):
    x = (1e4 + np.random.default_rng(0).normal(size=(2, 4, 190, 190))).astype(np.float32)
    x[0, :, 0, 0] = first
    mean, variance = pm.zeros(4), pm.zeros(4)
    y = pm.batch_norm(pm.matrix(x), mean, variance, training=True, momentum=1).numpy()
    np.testing.assert_allclose(variance, x.var((0, 2, 3), np.float64, ddof=1), rtol=1e-4)
    np.testing.assert_allclose(mean, x.mean((0, 2, 3), np.float64), rtol=2e-7)
    np.testing.assert_allclose(y.std((0, 2, 3), np.float64), 1, rtol=1e-4)


@pytest.mark.host
def test_a_constant_gives_the_bias_and_an_empty_batch_moves_nothing():
    assert pm.layer_norm(pm.full((1, 77), 12345.678), 77, bias=pm.ones(77)).tolist() == [[1] * 77]
    norm, x = pm.nn.BatchNorm1d(2), pm.matrix(np.zeros((0, 2), np.float32), requires_grad=True)
    norm(x).sum().backward()
    assert (norm.running_var.tolist(), norm.weight.grad.tolist(), x.grad.shape) == ([1, 1], [0, 0], (0, 2))


@pytest.mark.needs
def test_float16_squares_do_not_overflow():
    helpers.check(Sample(pm.layer_norm, draw(2, 300, low=-6e4, high=6e4, grad=False), (300,)), "float16")


@pytest.mark.host
def test_training_batch_norm_reads_all_of_x_twice_each_way():
    norm, x = pm.nn.BatchNorm2d(4), pm.matrix(np.ones((2, 4, 190, 190), np.float32), requires_grad=True)
    seed = pm.ones_like(x)
    with helpers.checked() as checker:
        norm(x).backward(seed)
    readers = [one.plan.label for one in checker.launches if any(view.same(x._view) for view in one.inputs)]
    assert readers == ["moments", "standardize", "standardize_backward_sums", "standardize_backward"]


@pytest.mark.host
@pytest.mark.parametrize(
    "sample",
    [
        Sample(pm.cross_entropy, draw(3, 3, values=(1, -np.inf, 2)), draw(3, dtype="int64", values=(0, 2))),
        Sample(pm.cross_entropy, draw(3, 3), draw(3, dtype="int64", values=(-100,))),
        Sample(pm.cross_entropy, draw(0, 3), draw(0, dtype="int64")),
        Sample(pm.cross_entropy, draw(3, 3), draw(3, dtype="uint8", low=0, high=2)),
    ],
    ids=["masked logits", "all ignored", "empty", "bytes"],
)
def test_cross_entropy_at_its_edges(sample):
    helpers.check(sample)


def along_axis(function):
    return lambda x, dim, dtype=None: function(x, dim)


def plus_operands(norm):
    """Over one or two values a norm's gradients cancel to rounding noise, which has no scale to be compared on."""

    def added(*args, **kwargs):
        operands = [one for one in (*args, *kwargs.values()) if hasattr(one, "requires_grad")]
        return norm(*args, **kwargs) + sum(one.flatten()[:1].sum() for one in operands)

    return added


def softplus(x, beta=1, threshold=20):
    """With the two settings that PyTorch has."""
    return pm.where(x * beta > threshold, x, pm.softplus(x * beta) / beta)


ACTIVATIONS = "elu gelu hardsigmoid hardswish leaky_relu prelu relu relu6 silu".split()  # noqa: SIM905
OTHERS = "batch_norm group_norm instance_norm layer_norm rms_norm mse_loss l1_loss cross_entropy".split()  # noqa: SIM905
OPERATORS = {
    **{f"nn.functional.{name}": getattr(pm, name) for name in ACTIVATIONS + OTHERS},
    "nn.functional.softplus": softplus,
    **{name: getattr(pm, name) for name in ("sigmoid", "tanh")},
    **{name: along_axis(getattr(pm, name)) for name in ("softmax", "log_softmax")},
}


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:.*differ in shape")
@pytest.mark.parametrize("name", OPERATORS)
def test_pytorchs_own_inputs(name):
    widest = helpers.present("float64", "float32")[0]
    for case in helpers.some(opinfo.samples(name), 3):
        if name.endswith("batch_norm") and case.input.ndim == 1:  # PyTorch lets this through if it is empty
            case.check_refused(pm.batch_norm)
        elif name.endswith(("group_norm", "layer_norm", "rms_norm")):
            case.check(plus_operands(OPERATORS[name]), widest, plus_operands(case.op.op))
        else:
            case.check(OPERATORS[name], widest, hardsigmoid if name.endswith("hardsigmoid") else None)
    for case in opinfo.errors(name):
        case.check_refused(OPERATORS[name])


@pytest.mark.parametrize("variant", ["batch_norm/whole", "batch_norm/folded"])
@pytest.mark.parametrize("x", [draw(3, 5), image(2, 8, 3, 5)], ids=["plain", "image"])
def test_eager_batch_norm_in_eval_mode_is_one_launch(x, variant):
    channels = x.shape[1]
    operands = draw(channels, grad=False), draw(channels, low=0.5, grad=False), draw(channels), draw(channels)
    with helpers.forced(variant):
        plan = helpers.check(Sample(pm.batch_norm, x, *operands)).checker.launches[0].plan
    assert (plan.label, len(helpers.kernels_of(plan))) == ("batch_norm", 1 if variant.endswith("whole") else 2)


@pytest.mark.host
def test_frozen_batch_norm_gives_the_gradient_of_the_statistics_that_it_used():
    x, mean, variance = pm.matrix([[1.0], [3.0]], requires_grad=True), pm.zeros(1), pm.matrix([4.0])
    y = pm.batch_norm(x, mean, variance, eps=0.0)
    variance += 12
    y.sum().backward()
    helpers.assert_close(x.grad, [[0.5], [0.5]])
    with pm.no_grad():
        helpers.assert_close(pm.batch_norm(x, mean, variance, eps=0.0), [[0.25], [0.75]])


@pytest.mark.host
@pytest.mark.parametrize("place", range(5))
def test_batch_norm_names_the_operand_that_is_no_matrix(place):
    operands = [pm.ones((2, 3)), *[pm.ones(3)] * 4]
    operands[place] = np.ones(3)
    name = ("x", "running_mean", "running_var", "weight", "bias")[place]
    with pm.no_grad(), pytest.raises(TypeError, match=f"batch_norm: {name} must be a Matrix"):
        pm.batch_norm(*operands)
