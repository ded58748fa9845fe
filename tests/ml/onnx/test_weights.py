"""Which of a file's constants are parameters."""

import numpy as np
import onnx
import pytest
import torch
from onnx_graphs import compare, proto
from zoo import images

import helpers
import pumice as pm

pytestmark = pytest.mark.host
NETWORK = """(float[N, 2, 4, 4] x) => (float[N, 3] y) {
    shape = Constant <value_ints = [1, 3, 1, 1]> () eps = Constant <value_floats = [0.00001]> ()
    c = Conv (x, kernel) spread = Reshape (bias, shape) biased = Add (c, spread)
    n = BatchNormalization (biased, gamma, beta, mean, variance) pooled = GlobalAveragePool (n) flat = Flatten (pooled)
    product = MatMul (flat, head) scaled = Mul (product, scale) shifted = Add (scaled, eps) y = Add (shifted, mask) }"""
SHAPES = {"kernel": (3, 2, 3, 3), "head": (3, 3)} | dict.fromkeys(("bias", "gamma", "beta", "mean", "scale"), (3,))
VALUES = {name: images(*shape, seed=i) for i, (name, shape) in enumerate(SHAPES.items())}
VALUES |= {"variance": np.float32([1, 2, 3]), "mask": np.float32([0, 0, -1e4])}
X = images(2, 2, 4, 4)


def network(*initializers):
    model = proto(NETWORK, **{name: VALUES[name] for name in initializers})
    for name in VALUES.keys() - initializers:
        value = onnx.numpy_helper.from_array(VALUES[name])
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
    return compare(model, {"x": X})


def test_a_file_with_all_its_weights_in_constant_nodes_trains():
    model = network()
    parameters = dict(model.named_parameters())
    assert parameters.keys() == {"kernel", "bias", "gamma", "beta", "head", "scale"}
    assert dict(model.named_buffers()).keys() == {"mean", "variance"}
    t = {name: torch.tensor(x, requires_grad=name in parameters) for name, x in VALUES.items()}
    y = torch.conv2d(torch.tensor(X), t["kernel"], t["bias"])
    y = torch.nn.functional.batch_norm(y, t["mean"], t["variance"], t["gamma"], t["beta"])
    (y.mean((2, 3)) @ t["head"] * t["scale"]).sum().backward()
    model(pm.matrix(X)).sum().backward()
    for name, parameter in parameters.items():
        helpers.assert_close(parameter.grad, t[name].grad)
    before = model.run(None, {"x": X})[0].sum()
    pm.optim.SGD(model.parameters(), lr=0.01).step()
    assert model.run(None, {"x": X})[0].sum() < before


def test_beside_initializers_only_the_constants_of_layers_are_parameters():
    assert dict(network("head").named_parameters()).keys() == {"kernel", "bias", "gamma", "beta", "head"}


def test_a_fixed_table_or_a_mask_of_scores_is_no_parameter():
    text = """(float[2, 2] x, int64[1, 2] positions) => (float[2, 2] y, float[2, 2] angles) {
        rates = Constant <value = float[2, 1] {1, 0.1}> () mask = Constant <value = float[2] {0, -9}> ()
        p = Cast <to = 1> (positions) angles = MatMul (rates, p)
        q = MatMul (x, w) scores = MatMul (q, x) y = Add (scores, mask) }"""
    model = pm.load_onnx(proto(text, w=images(2, 2)).SerializeToString())
    assert list(model.state_dict()) == ["w"]


def test_a_state_without_the_constant_weights_loads_but_one_with_some_of_them_does_not():
    model = network("head")
    model.load_state_dict({"head": 2 * VALUES["head"]})
    state = model.state_dict()
    assert (state["head"].tolist(), state["bias"].tolist()) == ((2 * VALUES["head"]).tolist(), VALUES["bias"].tolist())
    with pytest.raises(ValueError, match=r"lacks .*'kernel'"):
        model.load_state_dict({name: VALUES[name] for name in ("head", "bias")})


def test_an_optimizer_tells_a_model_with_no_parameters_from_a_used_generator():
    model = pm.load_onnx(proto("(float[2] x) => (float[2] y) { y = Relu (x) }").SerializeToString())
    with pytest.raises(ValueError, match="The model has no parameters"):
        pm.optim.SGD(model.parameters(), lr=0.1)
    list(used := pm.nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match="runs only once"):
        pm.optim.SGD(used, lr=0.1)
