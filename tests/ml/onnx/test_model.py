"""How a model runs: what the host does, where it is cut, what is captured, gradients and float16."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import zoo
from onnx_graphs import compare, labels, load, proto

import helpers
import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.hooks.hook import Hook
from pumice.engine.runtime import specialization
from pumice.ml.onnx import interpreter
from pumice.ml.transforms import function

SCALED = "(float[N, 4] x) => (float[N, 4] y, float[N, ?] z) { p = Mul (x, w) y = Relu (p) z = Neg (x) }"
W = np.float32([1, 2, 3, 4])
PICKED = """(float[N] x) => (float[?] y, int64[?] count) <float zero = {0}, int64 none = {0}, int64 one = {1}> {
    positive = Greater (x, zero) at = NonZero (positive) rows = Transpose (at) kept = GatherND (x, rows)
    y = Mul (kept, w) top = ReduceMax <keepdims = 0> (x) limit = Cast <to = 7> (top) count = Range (none, limit, one)
}"""


def count_node_runs(monkeypatch):
    counts, run = [], interpreter.Interpreter.run
    monkeypatch.setattr(
        interpreter.Interpreter, "run", lambda self, some, values: [counts.append(len(some)), run(self, some, values)]
    )
    return counts


@pytest.mark.host
def test_a_run_is_checked_unless_it_is_like_the_last():
    model, x = load(SCALED, w=W), np.float32([[1, -2, 3, 4]])
    bad = [
        (TypeError, "Convert with", None, {"x": x.astype("float64")}),
        (ValueError, "has shape", None, {"x": x.T}),
        (ValueError, "no input 'w'", None, {"x": x, "w": 1}),
        (ValueError, "no output 'p'", ["p"], {"x": x}),
    ]
    for error, message, names, feed in bad:
        for given in (x, -x, x.astype(">f4"), -x.astype(">f4"), x):
            np.testing.assert_array_equal(model.run(None, {"x": given})[1], -given)
        with pytest.raises(error, match=message):
            model.run(names, feed)
    np.testing.assert_array_equal(model.run(names := ["z"], {"x": x}), [-x])
    names[0] = "y"
    np.testing.assert_array_equal(model.run(names, {"x": x}), [np.maximum(x * W, 0)])


@pytest.mark.host
def test_interface_is_onnxruntimes():
    data = proto(SCALED, w=W).SerializeToString()
    model, session, feed = pm.load_onnx(data), zoo.session(data), {"x": [[1, -2, 3, 4]]}
    for ours, theirs in zip(
        (*model.get_inputs(), model.get_outputs()[0]), (*session.get_inputs(), session.get_outputs()[0]), strict=True
    ):
        assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)
    assert model.get_outputs()[1].shape == ["N", None]
    for names in (None, [], ["z"], ["z", "y"]):
        assert zoo.error_of(model.run(names, feed), session.run(names, feed)) == 0


def test_outputs_may_be_inputs_constants_empty_or_the_same():
    text = """(float[N] x) => (float[N] x, float[4] w, int64[1] s, float[N] a, float[N] b) {
        s = Shape (x) a = Neg (x) b = Neg (x) }"""
    compare(proto(text, w=W), {"x": W[:3]}, {"x": W[:0]})


def test_shape_arithmetic_is_on_the_host_in_64_bits_and_tensor_arithmetic_is_not():
    text = """(int64[A, B] x) => (int64[?] y) <int64[1] big = {1099511627776}> {
        s = Shape (x) n = ReduceProd (s) huge = Mul (n, big) back = Div (huge, big) flat = Reshape (x, back)
        y = Add (flat, huge) }"""
    with helpers.checked() as checker:
        (y,) = load(text).run(None, {"x": np.arange(6).reshape(2, 3)})
    assert y.tolist() == [6 * 2**40 + i for i in range(6)]
    assert labels(checker) == ["add"]


def test_a_large_mask_that_follows_from_sizes_is_made_on_the_device():
    text = """(float[N] x) => (bool[N, N] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
        n = Size (x) r = Range (zero, n, one) c = Unsqueeze (r, last) y = Less (r, c) }"""
    with helpers.checked() as checker:
        (y,) = load(text).run(None, {"x": np.zeros(200, np.float32)})
    np.testing.assert_array_equal(y, np.tri(200, k=-1, dtype=bool))
    assert labels(checker) == ["less"]


def test_sizes_that_depend_on_data_follow_it_through_replays():
    values = [3, -1, 2.5], [3, 1, 2.5], [-1, -1, -1], [5, -1, 2.5], [3, -1, 2.5], [9000, 1]
    model = compare(proto(PICKED, w=W[1:2]), *({"x": np.float32(one)} for one in values))
    assert len(model._program()._stages) == 2  # both sizes are read at one cut


@pytest.mark.parametrize("text", [SCALED, PICKED])
def test_a_repeated_shape_runs_no_node_in_python_and_weights_never_return_to_the_host(text, monkeypatch, engine):
    model, feed = load(text, w=W), {"x": np.ones((3, 4) if text is SCALED else 4, np.float32)}
    counts, downloads, download = count_node_runs(monkeypatch), [], engine.download
    monkeypatch.setattr(engine, "download", lambda view, *out: [downloads.append(view.storage), download(view)][1])
    first = model.run(None, feed)
    model.run(None, feed)
    assert counts
    counts.clear()
    assert zoo.error_of(model.run(None, feed), first) == 0
    assert not counts
    assert next(model.parameters())._view.storage not in downloads


@pytest.mark.host
def test_unseen_shapes_share_a_graph_and_the_cache_is_bounded():
    model = load(SCALED, w=W)
    for n in range(1, 20):
        model.run(None, {"x": np.ones((n, 4), np.float32)})
    assert [graph.is_dynamic for graph in model.graphs()] == [True, False]
    for n in sorted([*range(1, 20)] * specialization.HOT):
        np.testing.assert_array_equal(model.run(None, {"x": np.ones((n, 4), np.float32)})[0], np.tile(W, (n, 1)))
    assert len(list(model.graphs())) == 1 + function.MAX_SIGNATURES


@pytest.mark.host
def test_kept_graphs_give_way_when_memory_is_short():
    with pm.Engine(memory_limit=16 << 20):
        model = load(SCALED, w=W)
        for n in sorted([*range(60_000, 60_008)] * specialization.HOT):
            assert model.run(None, {"x": np.ones((n, 4), np.float32)})[0][-1].tolist() == W.tolist()


@pytest.mark.host
def test_a_deleted_model_frees_its_memory_without_the_garbage_collector():
    with pm.Engine() as engine:
        gc.disable()
        try:
            model = load("(float[N, 512] x) => (float[N, 512] y) { y = MatMul (x, w) }", w=np.ones((512, 512), "f"))
            for n in (300, 310, 320):
                model.run(None, {"x": np.ones((n, 512), np.float32)})
            del model
            assert engine.memory().used < 1 << 16
        finally:
            gc.enable()


@pytest.mark.host
def test_threads_share_a_model():
    model = load(PICKED, w=W[1:2])

    def work(seed):
        for i in range(12):
            x = np.random.default_rng(seed + i // 3).integers(-3, 4, 4).astype(np.float32)
            np.testing.assert_array_equal(model.run(["y"], {"x": x})[0], 2 * x[x > 0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.host
def test_dispatches_are_named_after_their_nodes():
    class Paths(Hook):
        def after(self, launch):
            seen.extend(one.origin[0][3] for one in launch.semantics)

    named = proto(SCALED, w=W)
    named.graph.node[0].name = "/block/scale"
    model = pm.load_onnx(named.SerializeToString())
    for _ in range(2):
        seen = []
        with observe(Paths()):
            model.run(None, {"x": np.ones((2, 4), np.float32)})
        assert sorted(seen) == ["/block/scale", "Neg_2", "Relu_1"]


@pytest.mark.host
def test_local_functions_are_inlined():
    text = """<ir_version: 9, opset_import: ["": 18, "mine": 1]> g (float[N] x) => (float[N] y) { y = mine.Twice (x) }
        <domain: "mine", opset_import: ["": 18]> Twice (a) => (b) { b = Add (a, a) }"""
    compare(onnx.parser.parse_model(text), {"x": W})


def test_gradients_match_pytorch_and_training_reaches_the_replays(tmp_path):
    reference, x = zoo.seeded(zoo.SmallViT), zoo.images(2, 3, 16, 16)
    with torch.no_grad():
        for parameter in reference.parameters():  # or the exporter would store equal weights once
            parameter += 0.1 * torch.randn_like(parameter)
    model = pm.load_onnx(zoo.export(reference, x, tmp_path / "vit.onnx", dynamo=False, opset=14))
    before = model.run(None, {"x": x})[0]
    given, tensor = pm.matrix(x, requires_grad=True), torch.tensor(x, requires_grad=True)
    for loss in ((model(given) ** 2).mean(), (reference(tensor) ** 2).mean()):
        loss.backward()
    helpers.assert_close(given.grad, tensor.grad, 1e-4)
    helpers.assert_close(dict(model.named_parameters())["patches.weight"].grad, reference.patches.weight.grad, 1e-4)
    pm.optim.SGD(model.parameters(), lr=0.1).step()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    after = model.run(None, {"x": x})[0]
    helpers.assert_close(after, reference(tensor), 1e-4)
    assert np.abs(after - before).max() > 0.1


def test_a_training_step_through_a_model_can_be_captured():
    model = load("(int64[N] ids) => (float[N, 1] y) { y = Gather (table, ids) }", table=np.zeros((3, 1), np.float32))
    optimizer = pm.optim.SGD(model.parameters(), lr=1)

    @pm.capture
    def step(ids):
        optimizer.zero_grad()
        model(ids=ids).sum().backward()
        optimizer.step()

    for _ in range(3):
        step(pm.matrix([0, 2, 2]))
    with pm.no_grad():
        assert model(pm.matrix([0, 1, 2])).tolist() == [[-3], [0], [-6]]


@pytest.mark.needs
def test_float16_narrows_products_and_keeps_what_would_overflow_or_vanish():
    text = """(float[N, 8] x, float[N, 8] mask) => (float[N, 8] masked, float[N, 1] energy, float[N, 8] tiny,
                                                  float[N, 8] huge, float[N, 8] faint)
        <float lowest = {-3.4e38}, float small = {1e-9}, int64[1] last = {1}> {
        p = MatMul (x, w) penalty = Mul (mask, lowest) sum = Add (p, penalty) masked = Softmax (sum)
        squares = Mul (p, p) energy = ReduceSum (squares, last) tiny = Mul (p, small)
        huge = MatMul (p, large) faint = MatMul (p, slight) }"""
    w = zoo.images(8, 8, seed=1)
    weights = {"w": 200 * w, "large": 1e5 * w, "slight": 1e-9 * w}
    feed = {"x": zoo.images(3, 8), "mask": np.float32([[0] * 4 + [1] * 4, [1] * 8, [0] * 8])}
    model, want = load(text, dtype="float16", **weights), load(text, **weights).run(None, feed)
    assert {name: x.dtype.name for name, x in model.named_parameters()} == {
        "w": "float16",
        "large": "float32",
        "slight": "float32",
    }
    assert zoo.error_of(model.run(None, feed), want) < 3e-3
    with helpers.checked() as checker, pm.no_grad():
        assert zoo.error_of([y.numpy() for y in model(*map(pm.matrix, feed.values()))], want) < 3e-3
    first = next(launch for launch in checker.launches if launch.plan.label.startswith("matmul"))
    assert {spec.dtype.name for spec in first.plan.inputs} == {"float16"}
    assert zoo.error_of([y.numpy() for y in model(*map(pm.matrix, feed.values()))], want) < 3e-3  # on the tape


def test_float32_runs_a_float16_file_on_any_device():
    model = load(SCALED.replace("float", "float16"), dtype="float32", w=W.astype(np.float16))
    with helpers.checked() as checker:
        y, _ = model.run(None, {"x": np.ones((1, 4), np.float16)})
    assert (y.dtype, y.tolist()) == (np.float16, [W.tolist()])
    assert {spec.dtype.name for launch in checker.launches for spec in launch.plan.outputs} == {"float32"}


@pytest.mark.host
def test_a_feed_overrides_an_initializer_that_is_listed_as_an_input():
    text = "(float[4] x, float[4] w, int64[2] shape) => (float[?, ?] y) { p = Mul (x, w) y = Reshape (p, shape) }"
    feeds = {"x": W}, {"x": W, "w": -W}, {"x": W, "shape": np.array([4, 1])}, {"x": W}
    model = compare(proto(text, w=W, shape=np.array([2, 2])), *feeds)
    assert [one.name for one in model.get_inputs()] == ["x"]
    assert [one.name for one in model.get_overridable_initializers()] == ["w", "shape"]
    assert pickle.loads(pickle.dumps(model)).run(None, feeds[1])[0].tolist() == [[-1, -4], [-9, -16]]


@pytest.mark.parametrize("name", ["float32", pytest.param("float16", marks=pytest.mark.needs)])
def test_a_model_that_release_0_1_pickled_still_runs(name):
    model, feed, wanted = pickle.loads(Path(__file__).with_name(f"release_0_1_{name}.pickle").read_bytes())
    assert zoo.error_of(model.run(None, feed), wanted) < helpers.TOLERANCE[name]
    assert list(model.state_dict()) == ["w", "bias", "gain"]


@pytest.mark.host
def test_a_pool_whose_padding_follows_the_size_holds_at_any_size():
    text = """(float[1, 2, H, W] x) => (float[1, 2, ?, ?] y) {
        y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER"> (x) }"""
    sizes = (23, 27), (14, 33), (38, 17), (15, 16), (40, 41), (21, 20)
    compare(proto(text), *({"x": zoo.images(1, 2, *size)} for size in sizes))


@pytest.mark.host
def test_a_bad_index_is_raised_in_the_thread_that_gave_it_and_in_no_other():
    model = load("(int64[N] ids) => (float[N] y) { y = Gather (w, ids) }", w=W)
    model.run(None, {"ids": [0, 1]})

    def work(number):
        for turn in range(30):
            ids = [9 if number == 0 else number] * (2 + turn % 3)
            if number:
                assert model.run(None, {"ids": ids})[0][0] == W[number]
            else:
                with pytest.raises(IndexError, match="index 9"):
                    model.run(None, {"ids": ids})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("dtype", [pytest.param(None, marks=pytest.mark.needs), "float32"])
def test_outputs_go_into_the_callers_arrays(dtype):
    model = load("(float16[N] x) => (float16[N] y, int64[1] n) { y = Neg (x) n = Shape (x) }", dtype=dtype)
    feed, y = {"x": np.float16([1, 2, 3])}, np.zeros(6, np.float16)
    got = model.run(None, feed, out=[given := y[::2], None])
    assert got[0] is given and y.tolist() == [-1, 0, -2, 0, -3, 0] and got[1].tolist() == [3]
    with pytest.raises(ValueError, match=r"out for 'n' must be .* shape \(1,\) and dtype int64"):
        model.run(None, feed, out=[spared := np.zeros(3, np.float16), np.zeros(2, np.int64)])
    assert not spared.any()
    with pytest.raises(TypeError, match=r"out must be a list .* \['y'\], not ndarray"):
        model.run(["y"], feed, out=spared)
