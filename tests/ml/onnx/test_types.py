"""Models in bfloat16 and the narrow types, sequences and optionals at a model's edge, and the judge of files."""

import ml_dtypes
import numpy as np
import onnx_files
import pytest
from onnx_files import Verdict
from onnx_graphs import compare, load, proto
from single_nodes import feed_of, model_of
from zoo import images

import helpers
import pumice as pm

pytestmark = pytest.mark.host


def test_bfloat16_weights_are_read_as_they_are_stored():
    x, w, table = (images(*shape).astype(ml_dtypes.bfloat16) for shape in ((3, 128), (128, 64), (200, 64)))
    text = """(bfloat16[N, 128] x, int64[N] ids) => (bfloat16[N, 64] y)
        { p = MatMul (x, w) e = Gather (table, ids) s = Add (p, e) y = Tanh (s) }"""
    model, ids = load(text, w=w, table=table), np.array([5, 199, 0])
    assert [str(weight.dtype) for weight in model.parameters()] == ["bfloat16"] * 2
    with helpers.checked() as checker:
        (y,) = model.run(None, {"x": x, "ids": ids})
    assert max(view.spec.size for launch in checker.launches for view in launch.outputs) == x.size
    want = np.tanh(x.astype(float) @ w.astype(float) + table[ids].astype(float))
    assert y.dtype == x.dtype
    helpers.assert_close(y.astype(np.float32), want, 2**-8)
    model(pm.matrix(x), pm.matrix(ids)).sum().backward()
    assert all(weight.grad.dtype == "bfloat16" for weight in model.parameters())


def test_a_float_is_rounded_to_four_bits_and_wraps():
    text = "(float[6] x) => (int8[6] y) { a = Cast <to = 22> (x) y = Cast <to = 3> (a) }"
    compare(proto(text, 21), {"x": np.float32([-9, 9, 17, 1.7, -1.2, 7])})


@pytest.mark.parametrize("fmod", [0, 1])
def test_a_remainder_is_exact_and_its_zero_has_a_sign(fmod):
    floats = np.float32([0, -0.0, 1, -1, 2.5, -0.3, 1e-3, 3e7, -1e30, np.inf, np.nan])
    for values in (floats, np.int8([1, -7, 3, 127, -128])):
        feed = feed_of(operands := [values[:, None], values])
        with np.errstate(all="ignore"):
            want = (np.fmod if fmod else np.mod)(*operands)
        (got,) = pm.load_onnx(model_of("Mod", operands, fmod=fmod)).run(None, feed)
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_the_sign_of_nan_is_nan():
    compare(proto("(float[3] x) => (bool[3] y) { s = Sign (x) y = IsNaN (s) }"), {"x": np.float32([np.nan, 0, -2])})


SEQUENCES = """(seq(float[?]) rows, optional(float[?]) extra) => (seq(float[?]) y, optional(float[?]) same) {
    has = OptionalHasElement (extra) same = Identity (extra)
    y = If (has) <then_branch = a () => (seq(float[?]) t) {
                      e = OptionalGetElement (extra) t = SequenceInsert (rows, e) },
                  else_branch = b () => (seq(float[?]) t) { t = Identity (rows) }>
}"""


def test_sequences_and_optionals_go_in_and_out():
    model, rows = load(SEQUENCES), [np.float32([1, 2]), np.float32([3])]
    assert [one.type for one in model.get_inputs()] == ["seq(tensor(float))", "optional(tensor(float))"]
    y, same = model.run(None, {"rows": rows, "extra": [4, 5]})
    assert ([one.tolist() for one in y], same.tolist()) == ([[1, 2], [3], [4, 5]], [4, 5])
    assert model.run(None, {"rows": []}) == [[], None]
    given = list(map(pm.matrix, rows))
    y, same = model(given)
    y[0] += 1
    assert same is None and given[0].tolist() == [1, 2]
    with pytest.raises(TypeError, match=r"'rows' must be a list of float32\[\?\], not ndarray"):
        model.run(None, {"rows": rows[0]})


def test_nodes_may_come_in_any_order():
    text = """(float[2] x, bool c) => (float[2] y) {
        y = If (c) <then_branch = a () => (float[2] t) { t = Neg (v) },
                    else_branch = b () => (float[2] t) { t = Abs (x) }>
        v = Add (u, x) u = Relu (x) }"""
    compare(proto(text), {"x": np.float32([1, -2]), "c": np.array(True)})
    with pytest.raises(ValueError, match="nothing before it makes"):
        load(text.replace("Relu (x)", "Relu (v)"))


def test_files_are_judged_by_onnxruntime(tmp_path):
    bodies = {
        Verdict.RIGHT: "(float[N, 2] x) => (float[N, 2] y) { y = Relu (x) }",
        Verdict.REFUSED: "(string[2] x) => (string[2] y) { y = Identity (x) }",
        Verdict.NO_REFERENCE: "(float[2] x) => (float[2] y) { y = other.Fancy (x) }",
    }
    for verdict, text in bodies.items():
        (tmp_path / verdict.name).write_bytes(proto(text).SerializeToString())
    assert [found[1] for found in onnx_files.judge_all([tmp_path / one.name for one in bodies])] == list(bodies)
    feed, (y,), _ = onnx_files.reference(tmp_path / "RIGHT")
    assert onnx_files.judge(tmp_path / "RIGHT", feed, [y + 0.1], np.asarray)[0] is Verdict.WRONG
