"""Group norm and squeeze-and-excite are found however they are spelled."""

import pytest
from images import agree_at_every_size, images, labels, launches, weights

import helpers
import pumice as pm
from pumice.ml.transforms import image_patterns


def exported(x, weight, bias, groups=4):
    rows = x.reshape(x.shape[0], groups, -1)
    y = pm.group_norm(rows, groups, weight[:groups], bias[:groups]).reshape(x.shape)
    return y * weight.reshape(-1, 1, 1) + bias.reshape(-1, 1, 1)


SPELLINGS = {
    "exported": exported,
    "group_norm": lambda x, weight, bias: pm.group_norm(x, 4, weight, bias),
    "instance_norm": lambda x, weight, bias: pm.instance_norm(x) * weight.reshape(-1, 1, 1),
}


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_group_norm_keeps_the_layout_and_takes_its_activation(spelling, kind, use):
    use(helpers.engine_like(kind))
    weight, bias, w = weights(24), weights(24, 1)[:, 0], weights(4, 24, 3, 3)
    found = launches(lambda x: pm.conv2d(pm.silu(SPELLINGS[spelling](x, weight, bias)), w, stride=2), *images([24]))
    assert list(found) == ["group_norm+silu", "conv2d"]
    assert kind == "cpu" or found["group_norm+silu"] == ["moments"]


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_a_1x1_convolution_scales_a_large_image_itself(kind, use, monkeypatch):
    use(helpers.engine_like(kind))
    monkeypatch.setattr(image_patterns, "_LARGE", 1000)
    weight, bias, w, given = weights(24), weights(24, 1)[:, 0], weights(4, 24, 1, 1), operands(24)
    found = labels(lambda x: pm.conv2d(pm.relu(exported(x, weight, bias)), w), *images([24]))
    assert found == ["group_moments", "standardize+relu+conv2d"]
    found = labels(lambda x: pm.conv2d(by_convolutions(x, *given), w), *images([24]))
    assert found == ["squeeze_excite+sigmoid", "mul+conv2d"]


@pytest.mark.host
def test_group_norm_at_any_size(use):
    use(helpers.engine_like("discrete"))
    weight, bias = weights(8), weights(8, 1)[:, 0]
    found = agree_at_every_size(lambda x: pm.relu(exported(x, weight, bias)).sum(1), [8], [(6, 4), (8, 6), (30, 14)])
    assert found[0] == "group_norm+relu"


@pytest.mark.host
def test_group_norm_stays_for_its_gradient():
    weight = weights(8)
    weight.requires_grad = True

    def step(x):
        pm.relu(pm.group_norm(x, 2, weight)).sum().backward()
        grad, weight.grad = weight.grad, None
        return grad

    assert "moments" in labels(step, *images([8]))


def by_convolutions(x, w1, b1, w2, b2):
    hidden = pm.silu(pm.conv2d(x.mean((2, 3), keepdims=True), w1[..., None, None], b1))
    return x * pm.sigmoid(pm.conv2d(hidden, w2[..., None, None], b2))


def by_linear_layers(x, w1, b1, w2, b2):
    hidden = pm.relu(pm.adaptive_avg_pool2d(x, 1).flatten(1) @ w1.T + b1)
    return x * pm.sigmoid(pm.linear(hidden, w2))[..., None, None]


def operands(channels, dtype="float32"):
    return [weights(*shape, dtype=dtype) / 2 for shape in ((6, channels), (6,), (channels, 6), (channels,))]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("gate", [by_convolutions, by_linear_layers])
def test_squeeze_and_excite_is_two_dispatches(gate, dtype):
    given, w = operands(40, dtype), weights(8, 40, 1, 1, dtype=dtype)
    found = launches(lambda x, skip: pm.conv2d(gate(x, *given) + skip, w), *images([40, 40], dtype))
    assert list(found) == ["gated_by_excitation+add", "conv2d"]
    assert found["gated_by_excitation+add"] == ["excite"] * 2


@pytest.mark.host
def test_squeeze_and_excite_at_any_size():
    given = operands(7)
    found = agree_at_every_size(lambda x: by_convolutions(x, *given), [7], [(6, 4), (8, 6), (30, 14)])
    assert found == ["gated_by_excitation"]


@pytest.mark.host
def test_a_mean_that_is_read_twice_stays():
    w1, b1, w2, _ = operands(8)
    found = labels(lambda x: pm.linear(pm.relu(pm.linear(m := x.mean((2, 3)), w1, b1)), w2) + m, *images([8]))
    assert found[0] == "mean"


@pytest.mark.host
def test_a_gate_for_another_image_stays_apart():
    w1, b1, w2, b2 = operands(8)
    gate = lambda x: pm.sigmoid(pm.linear(pm.relu(pm.linear(x.mean((2, 3)), w1, b1)), w2, b2))[..., None, None]  # noqa: E731
    assert labels(lambda x, other: gate(x) * other, *images([8, 8])) == ["squeeze_excite+sigmoid", "mul"]
