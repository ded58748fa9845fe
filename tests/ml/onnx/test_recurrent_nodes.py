"""LSTM, GRU and RNN against onnxruntime."""

import numpy as np
import pytest
from onnx_graphs import labels
from single_nodes import Stored, agree, feed_of, floats, model_of

import helpers
import pumice as pm

pytestmark = pytest.mark.host
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


@pytest.fixture(autouse=True)
def symbolic_sizes_must_work(monkeypatch):
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")


def inputs(op, length, directions=1, lengths=False, peepholes=False):
    rows, state = GATES[op] * 4, floats(directions, 3, 4)
    weights = [Stored(floats(directions, *shape, scale=0.5)) for shape in ((rows, 5), (rows, 4), (2 * rows,))]
    more = [state**2, Stored(floats(directions, 12)) if peepholes else None] if op == "LSTM" else []
    return [floats(length, 3, 5), *weights, np.array([length, 2, 0], np.int32) if lengths else None, state, *more]


@pytest.mark.parametrize(
    ("op", "given", "attributes"),
    [
        ("LSTM", {"directions": 2, "lengths": True}, {"direction": "bidirectional"}),
        ("LSTM", {"peepholes": True}, {"clip": 0.8}),
        (
            "LSTM",
            {},
            {
                "input_forget": 1,
                "activations": ["HardSigmoid", "Tanh", "Softsign"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
        ("GRU", {}, {"linear_before_reset": 1, "direction": "reverse"}),
        ("GRU", {"lengths": True}, {}),
        ("RNN", {"directions": 2}, {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}),
    ],
)
def test_layer_matches_onnxruntime_at_each_length(op, given, attributes):
    calls = (inputs(op, length, **given) for length in (3, 4, 2))
    agree(op, *calls, outputs=3 if op == "LSTM" else 2, hidden_size=4, **attributes)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_one_recording_serves_every_length(direction):
    calls = (inputs("LSTM", length) for length in (50, 5, 16, 17, 33, 64, 7))
    model = agree("LSTM", *calls, outputs=[1, 0, 1], hidden_size=4, direction=direction)
    assert len(list(model.graphs())) == 2


@pytest.mark.parametrize(("op", "attributes"), [("LSTM", {}), ("GRU", {"linear_before_reset": 1})])
def test_a_step_is_one_product_and_one_cell(op, attributes):
    given = inputs(op, 6)
    model = pm.load_onnx(model_of(op, given, hidden_size=4, **attributes))
    with helpers.checked() as checker:
        model.run(None, feed_of(given))
    work = [name for name in labels(checker) if name not in ("concat", "convert")]
    assert work == ["linear", *["linear", f"{op.lower()}_cell"] * 6]
