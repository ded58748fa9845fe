"""Each form in which files keep a key-value cache grows in place, with onnxruntime's results."""

import numpy as np
import onnx
import pytest
import zoo
from onnx_graphs import proto
from single_nodes import Stored, feed_of, floats, model_of

import helpers
import pumice as pm
from pumice.ml.transforms.cache_logs import log_of

pytestmark = pytest.mark.host
MS, HEADS, SIZE = "com.microsoft::", 2, 16
ANGLES = [Stored(turn(floats(20, 8))) for turn in (np.cos, np.sin)]


def concat(x, past, _):
    return [past, x.reshape(len(x), HEADS, 1, SIZE)]


def standard(x, past, _):
    return [x, -x, x * 2, None, past, past.copy()]


def multi_head(x, past, _):
    return [x, -x, x * 2, None, None, None, past, past.copy()]


def projected(x, past, _):
    return [x, Stored(floats(32, 96, scale=0.2)), Stored(floats(96)), None, np.stack([past, past])]


def grouped(x, past, length):
    lasts = np.full(len(x), length, np.int32)
    return [np.tile(x, 2), -x, x * 2, past, past.copy(), lasts, np.int32(length + 1), *ANGLES]


FORMS = {
    "Concat": (concat, {"axis": 2}),
    "Attention": (standard, {"outputs": 3, "q_num_heads": HEADS, "kv_num_heads": HEADS}),
    f"{MS}MultiHeadAttention": (multi_head, {"outputs": 3, "num_heads": HEADS}),
    f"{MS}Attention": (projected, {"outputs": 2, "num_heads": HEADS, "unidirectional": 1}),
    f"{MS}GroupQueryAttention": (grouped, {"outputs": 3, "num_heads": 4, "kv_num_heads": HEADS, "do_rotary": 1}),
}


def stepped(data, feed_at, caches, steps=8, tolerance=2e-5, dtype=None):
    """The addresses of the last few steps' caches. `caches` are the inputs that the last outputs come back as."""
    model, session, ours, theirs, held = pm.load_onnx(data, dtype), zoo.session(data), {}, {}, []
    for i in range(steps):
        feed = feed_at(i)
        with pm.no_grad():
            got = model(**{name: pm.matrix(x) for name, x in feed.items()} | ours)
        got, want = got if isinstance(got, tuple) else (got,), session.run(None, feed | theirs)
        ours, theirs = (dict(zip(caches, results[-len(caches) :], strict=True)) for results in (got, want))
        held.append((got, want))
    last = (y for got, _ in held[3:] for y in got[-len(caches) :])
    addresses = {(log.rows if (log := log_of(y)) else y)._view.address for y in last}
    for got, want in held:
        assert [y.shape for y in got] == [y.shape for y in want]
        assert zoo.error_of([y.numpy() for y in got], want) <= tolerance
    return addresses


@pytest.mark.parametrize(("batch", "dtype"), [(2, "float32"), pytest.param(1, "float16", marks=pytest.mark.needs)])
@pytest.mark.parametrize("op", FORMS)
def test_a_cache_stays_where_it_is(op, batch, dtype, monkeypatch):
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")
    inputs_of, details = FORMS[op]

    def typed(x):
        if isinstance(x, Stored):
            return Stored(typed(x.array))
        return x.astype(dtype) if x is not None and x.dtype.kind == "f" else x

    def inputs(i):
        return list(map(typed, inputs_of(floats(batch, 1, HEADS * SIZE) + i / 8, floats(batch, HEADS, 2, SIZE), 2 + i)))

    caches = [name for name, x in feed_of(inputs(0)).items() if x.shape[-2:] == (2, SIZE)]
    data = onnx.load_from_string(model_of(op, inputs(0), **details))
    data.opset_import[0].version = 23
    data = data.SerializeToString()
    addresses = stepped(data, lambda i: feed_of(inputs(i)), caches, tolerance=2e-5 if dtype == "float32" else 1e-2)
    assert len(addresses) == len(caches)


@pytest.mark.parametrize(
    ("kept", "lasts", "window"),
    [
        (2, [(2 + i, 2 + i - 2 * (i > 0)) for i in range(8)], -1),  # a padded row, and a bias
        (12, [(2 + i, 1 + i) for i in range(8)], 3),  # a past with room to spare
        (12, [(n, n) for n in (2, 3, 4, 5, 6, 3, 4, 5)], -1),  # steps that are taken back
        (12, [(n, n) for n in (2, 3, 4, 5, 8, 9, 10, 11)], -1),  # places that are skipped
    ],
)
def test_a_row_is_written_at_its_own_place_with_no_copy_and_spares_the_past(kept, lasts, window, monkeypatch):
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")

    def inputs(i):
        given = grouped(floats(2, 1, HEADS * SIZE) + i / 4, floats(2, HEADS, kept, SIZE), lasts[i][0])
        given[5][1] = lasts[i][1]
        return given + [None, floats(2, 1, 1, lasts[i][0] + 1)] * (kept == 2)

    op = f"{MS}GroupQueryAttention"
    data = model_of(op, inputs(0), **FORMS[op][1], local_window_size=window)
    assert len(stepped(data, lambda i: feed_of(inputs(i)), ["x3", "x4"])) == 2


def test_a_merged_decoder_grows_its_cache_in_a_branch():
    text = """(float[1, 2, P, 4] past, float[1, 2, 1, 4] x, bool[1] cached) => (float[1, 2, ?, 4] present) {
        present = If (cached) <
            then_branch = a () => (float[1, 2, ?, 4] longer) { longer = Concat <axis = 2> (past, x) },
            else_branch = b () => (float[1, 2, ?, 4] first) { first = Concat <axis = 2> (x, x) } > }"""

    def feed(i):
        return {"past": floats(1, 2, 0, 4), "x": floats(1, 2, 1, 4) + i, "cached": np.array([i > 0])}

    data = proto(text).SerializeToString()
    assert len(stepped(data, feed, ["past"])) == 1
    model, x, caches = pm.load_onnx(data), pm.ones((1, 2, 1, 4)), [pm.zeros((1, 2, 0, 4))]
    step = pm.capture(lambda past: model(past, x, np.array([bool(past.shape[2])])))
    for _ in range(6):
        caches.append(step(caches[-1]))
    assert caches[-1].tolist() == np.ones((1, 2, 7, 4)).tolist()
    assert len({cache._view.address for cache in caches[3:]}) == 1


@pytest.mark.needs
@pytest.mark.parametrize("inner", ["float16", "float"])
def test_a_float32_cache_around_float16_attention_is_never_converted(inner):
    to = onnx.TensorProto.DataType.Value(inner.upper())
    text = f"""(float[1, 2, P, 8] past, float[1, 2, 1, 8] x) => (float[1, 2, 1, 8] y, float[1, 2, ?, 8] present) {{
        old = Cast <to = {to}> (past) q = Cast <to = {to}> (x) keys = Concat <axis = 2> (old, q)
        turned = Transpose <perm = [0, 1, 3, 2]> (keys) scores = MatMul (q, turned) weights = Softmax (scores)
        mixed = MatMul (weights, keys) y = Cast <to = 1> (mixed) present = Cast <to = 1> (keys) }}"""

    def feed(i):
        return {"past": floats(1, 2, 3, 8), "x": floats(1, 2, 1, 8) + i / 4}

    data, dtype = proto(text).SerializeToString(), "float16" if inner == "float" else None
    with helpers.checked() as checker:
        assert len(stepped(data, feed, ["past"], tolerance=1e-2, dtype=dtype)) == 1
    assert all(spec.dtype == "float32" for one in checker.launches for spec in one.plan.inputs if spec.size > 64)


def test_a_mask_that_is_an_array_costs_no_wait(monkeypatch):
    def inputs(i):
        return grouped(floats(1, 1, HEADS * SIZE), floats(1, HEADS, 2 + i, SIZE), 2 + i)

    op = f"{MS}GroupQueryAttention"
    data = model_of(op, inputs(0), **FORMS[op][1])
    model, feed = pm.load_onnx(data), feed_of(inputs(1))
    with monkeypatch.context() as patch, pm.no_grad():
        patch.setattr(model.engine, "download", None)
        got = model(**{name: pm.matrix(x) if x.dtype.kind == "f" else np.asarray(x) for name, x in feed.items()})
    assert zoo.error_of([y.numpy() for y in got], zoo.session(data).run(None, feed)) <= 2e-5
