"""Small ONNX models from text, and their comparison with onnxruntime."""

import numpy as np
import onnx
import zoo

import pumice as pm


def proto(text, opset=18, **initializers):
    """`text` is a graph in ONNX's syntax, from its inputs on."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "other": 1]> graph {text}')
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def load(text, opset=18, dtype=None, **initializers):
    return pm.load_onnx(proto(text, opset, **initializers).SerializeToString(), dtype)


def compare(model_proto, *feeds, tolerance=1e-5):
    """Each feed twice, so that the second run is captured."""
    data = model_proto.SerializeToString()
    model, session = pm.load_onnx(data), zoo.session(data)
    for feed in feeds:
        want = session.run(None, feed)
        for _ in range(2):
            assert zoo.error_of(model.run(None, feed), want) <= tolerance
    return model


def labels(checker):
    """The contract of each semantic dispatch that a Checker saw."""
    return [one.contract.name for launch in checker.launches for one in launch.semantics]
