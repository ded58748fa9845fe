"""What tests send to other processes. Those import this module by its name, so it is kept quick to import."""

import pickle

import numpy as np

import pumice as pm


@pm.capture
def doubled(x):
    return x * 2


class Shifted(pm.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pm.nn.Conv2d(3, 2, 1)
        self.fast = pm.capture(self.conv)

    @pm.capture
    def forward(self, x):
        return self.fast(x) + 1


def predict(model, array):
    with pm.no_grad():
        return model(pm.matrix(array)).numpy()


def round_trip(model):
    return pickle.loads(pickle.dumps(model))


def onnx_bytes(nodes, weights, shape):
    """A model from x, of that shape, to y."""
    import pytest

    pytest.importorskip("onnx")
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node(op, inputs, [output], **attributes) for op, inputs, output, attributes in nodes],
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def onnx_classifier():
    """Its three scores are an image's mean red, green and blue."""
    nodes = [("Conv", ["x", "w"], "c", {}), ("GlobalAveragePool", ["c"], "p", {}), ("Reshape", ["p", "to"], "y", {})]
    weights = {"w": np.eye(3, dtype=np.float32)[..., None, None], "to": np.array([-1, 3])}
    return onnx_bytes(nodes, weights, ["n", 3, "h", "w"])
