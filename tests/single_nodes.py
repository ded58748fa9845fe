"""Models of one node, whose inputs may have any sizes, and their comparison with onnxruntime."""

import numpy as np
import onnx
import zoo
from onnx import helper

import pumice as pm


class Stored:
    """An input that is in the file."""

    def __init__(self, array):
        self.array = np.asarray(array)


def floats(*shape, scale=1.0):
    return zoo.images(*shape, seed=[len(shape), *shape]) * np.float32(scale)


def whole(*shape, low=0, high=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def feed_of(inputs):
    return {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None and not isinstance(x, Stored)}


def model_of(op, inputs, outputs=1, **attributes):
    """`outputs` is their number, or a flag for each."""
    domain, _, name = op.rpartition("::")
    wanted = [f"y{i}" if on else "" for i, on in enumerate([1] * outputs if isinstance(outputs, int) else outputs)]
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, wanted, domain=domain, **attributes)],
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for name, x in feed_of(inputs).items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in wanted if name],
        [onnx.numpy_helper.from_array(x.array, f"x{i}") for i, x in enumerate(inputs) if isinstance(x, Stored)],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def agree(op, *calls, tolerance=2e-5, **details):
    """Each call is a list of inputs. The later ones have other sizes, and so run with symbolic ones."""
    data = model_of(op, calls[0], **details)
    model, session = pm.load_onnx(data), zoo.session(data)
    for feed in map(feed_of, calls):
        assert zoo.error_of(model.run(None, feed), session.run(None, feed)) <= tolerance
    return model
