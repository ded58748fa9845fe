"""If, Loop, Scan and sequences, against onnxruntime."""

import copy
import io

import numpy as np
import pytest
import torch
import zoo
from onnx_graphs import compare, load, proto
from zoo import images

import helpers
import pumice as pm

pytestmark = pytest.mark.host
CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "three": np.int64(3), "first": np.array([0]), "yes": True}
WEIGHT = {"w": images(4, 4, seed=1) / 2}
FEEDS = [{"x": images(n, 4, seed=n)} for n in (2, 5, 3, 6, 1, 7)]
LENGTH = "shape = Shape (x) n = Gather (shape, zero)"


@pytest.fixture(autouse=True)
def symbolic_sizes_must_work(monkeypatch):
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")


def graph(body, outputs="float[?, ?] y", opset=18):
    return proto(f"(float[N, 4] x) => ({outputs}) {{ {body} }}", opset, **CONSTANTS, **WEIGHT)


def reads_in(model, feed, monkeypatch):
    """How often one call on Matrices makes the host wait."""
    reads, numpy = [], pm.Matrix.numpy
    x = pm.matrix(feed["x"])
    with monkeypatch.context() as patch, pm.no_grad():
        patch.setattr(pm.Matrix, "numpy", lambda x: reads.append(x) or numpy(x))
        patch.setattr(pm.Matrix, "item", lambda x: x.numpy().item())
        model(x)
    return len(reads)


def branches(then, otherwise, rank="?, ?", dtype="float"):
    return (
        f"If (c) <then_branch = a () => ({dtype}[{rank}] t) {{ {then} }}, "
        f"else_branch = b () => ({dtype}[{rank}] t) {{ {otherwise} }}>"
    )


def test_a_branch_on_a_shape_costs_no_wait_even_if_it_gives_a_size(monkeypatch):
    size = branches("t = Identity (shape)", "t = Constant <value = int64[2] {2, -1}> ()", "2", "int64")
    value = branches("t = MatMul (x, w)", "t = Concat <axis = 0> (x, x)")
    model = compare(
        graph(
            f"{LENGTH} c = Greater (n, three) s = {size} u = Reshape (x, s) y = {value}", "float[?, ?] y, float[?, ?] u"
        ),
        *FEEDS,
    )
    assert reads_in(model, FEEDS[1], monkeypatch) == 0


def test_a_branch_on_an_integer_among_the_arrays_costs_no_wait(monkeypatch):
    text = f"""(float[N, 4] x, int64 rate) => (float[?, ?] y) {{
        usual = Constant <value = int64 {{16000}}> () twice = Add (rate, rate) c = Less (twice, usual)
        y = {branches("t = Neg (x)", "t = Concat <axis = 0> (x, x)")} }}"""
    feeds = [FEEDS[0] | {"rate": np.array(rate)} for rate in (16000, 4000, 8000, 7999)]
    model, reads = compare(proto(text), *feeds), []
    download = model.engine.download
    monkeypatch.setattr(model.engine, "download", lambda *given: reads.append(given) or download(*given))
    model.run(None, feeds[1])
    assert len(reads) == 1


def test_branches_on_data_nest_and_give_any_shapes(monkeypatch):
    inner = f"{LENGTH} big = Greater (n, three) t = " + branches("u = Neg (x)", "u = MatMul (x, w)").replace(
        "(c)", "(big)"
    ).replace("] t)", "] u)")
    places = "r = Relu (x) p = NonZero (r) t = Cast <to = 1> (p)"
    model = compare(
        graph(f"s = ReduceSum <keepdims = 0> (x) z = Sub (s, s) c = Less (s, z) y = {branches(inner, places)}"),
        *FEEDS,
        *({"x": -feed["x"]} for feed in FEEDS),
    )
    assert reads_in(model, {"x": -np.ones((2, 4), np.float32)}, monkeypatch) == 1


def test_a_branch_on_data_becomes_a_node_of_the_callers_capture():
    sign = "s = ReduceSum <keepdims = 0> (x) z = Sub (s, s) c = Less (s, z)"
    model = compare(graph(f"{sign} u = {branches('t = MatMul (x, w)', 't = Neg (x)')} y = Add (u, x)"), FEEDS[0])
    fast = pm.capture(lambda x: model(x * 2) + 1)
    with pm.no_grad():
        for x in (sign * feed["x"] for feed in FEEDS[:3] for sign in (1, -1)):
            helpers.assert_close(fast(pm.matrix(x)), model.run(None, {"x": x * 2})[0] + 1)
    assert all("branch(" in str(one.graph) for one in fast.graphs())


def test_the_side_that_is_not_taken_may_be_wrong_for_the_input():
    choice = branches("s = Squeeze (x, first) t = Unsqueeze (s, first)", "t = Identity (x)")
    compare(graph(f"{LENGTH} c = Equal (n, one) y = {choice}"), *FEEDS)


RECURRENCE = f"""{LENGTH} h0 = Gather (x, zero)
    h, y = Loop (n, yes, h0) <body = body (int64 i, bool go, float[4] h1) => (bool on, float[4] h2, float[4] row) {{
        on = Identity (go) r = Gather (x, i) m = MatMul (h1, w) s = Add (m, r) h2 = Tanh (s) row = Neg (h2)
    }}>"""


def test_a_loop_with_a_count_from_a_shape_never_waits_and_is_recorded_a_few_times(monkeypatch):
    model = compare(graph(RECURRENCE, "float[4] h, float[?, 4] y"), *FEEDS)
    before = len(list(model.graphs()))
    assert reads_in(model, {"x": images(12, 4)}, monkeypatch) == 0
    assert len(list(model.graphs())) <= before + 1


def test_a_loop_has_gradients_and_can_be_copied_and_captured():
    model = copy.deepcopy(pm.load_onnx(graph(RECURRENCE).SerializeToString()))
    x, w = torch.tensor(FEEDS[1]["x"]), torch.tensor(WEIGHT["w"], requires_grad=True)
    h, rows = x[0], []
    for row in x:
        rows.append(-(h := torch.tanh(h @ w + row)))
    torch.stack(rows).sum().backward()
    model(pm.matrix(x.numpy())).sum().backward()
    helpers.assert_close(dict(model.named_parameters())["w"].grad, w.grad)
    with pm.no_grad():
        helpers.assert_close(pm.capture(model)(pm.matrix(x.numpy())), torch.stack(rows))


def test_a_counter_stays_on_the_host_while_what_is_carried_grows(monkeypatch):
    body = f"""{LENGTH} start = Less (one, n)
    last, y = Loop (, start, one, x) <body = body (int64 i, bool go, int64 k, float[?, 4] all) =>
            (bool on, int64 next, float[?, 4] more) {{
        next = Add (k, one) on = Less (next, n) end = Unsqueeze (k, first)
        part = Slice (x, first, end, first) more = Concat <axis = 0> (all, part)
    }}>"""
    model = compare(graph(body, "int64 last, float[?, 4] y"), *FEEDS)
    assert reads_in(model, FEEDS[3], monkeypatch) == 0


def test_a_loop_ends_when_its_data_says_so():
    body = """limit = Constant <value = float {30}> ()
    y, sums = Loop (, yes, x) <body = body (int64 i, bool go, float[?, 4] a) => (bool on, float[?, 4] b, float s) {
        b = Add (a, a) s = ReduceL1 <keepdims = 0> (b) on = Less (s, limit)
    }>"""
    compare(graph(body, "float[?, 4] y, float[?] sums"), *FEEDS)


def test_a_loop_that_ends_on_data_becomes_a_node_of_the_callers_capture():
    body = """limit = Constant <value = float {30}> ()
    k, u = Loop (, yes, zero, x) <body = body (int64 i, bool go, int64 j, float[?, 4] a) =>
            (bool on, int64 next, float[?, 4] b) {
        next = Add (j, one) b = Add (a, a) s = ReduceL1 <keepdims = 0> (b) on = Less (s, limit)
    }> y = MatMul (u, w)"""
    model = compare(graph(body, "int64 k, float[?, 4] y"), FEEDS[0])
    fast = pm.capture(lambda x: [y + 1 for y in model(x)])
    with pm.no_grad():
        for x in (FEEDS[0]["x"], FEEDS[0]["x"] / 9, FEEDS[1]["x"], FEEDS[2]["x"]):
            for got, want in zip(fast(pm.matrix(x)), model.run(None, {"x": x}), strict=True):
                helpers.assert_close(got, want + 1)
    assert ["loop(" in str(one.graph) for one in fast.graphs()] == [True, True]
    with pytest.raises(NotImplementedError, match="under no_grad"):
        fast(pm.matrix(x))


def test_loops_and_branches_nest():
    body = f"""{LENGTH}
    y = Loop (n, yes, x) <body = outer (int64 i, bool go, float[?, 4] a) => (bool on, float[?, 4] b) {{
        on = Identity (go) c = Less (i, three)
        b = {
        branches(
            '''t = Loop (i, yes, a) <body = inner (int64 j, bool g, float[?, 4] p) => (bool o, float[?, 4] q) {
            o = Identity (g) q = MatMul (p, w)
        }>''',
            "t = Add (a, x)",
        )
    }
    }}>"""
    compare(graph(body), *FEEDS[:3])


def test_a_loop_of_no_turns_gives_empty_rows():
    compare(graph(RECURRENCE.replace("Loop (n,", "Loop (zero,"), "float[4] h, float[?, 4] y"), FEEDS[0])


def test_scan_along_any_axis_in_either_direction():
    body = """s0 = ReduceSum <keepdims = 0> (w, first) t = Transpose (x)
    last, y = Scan (s0, x, t) <num_scan_inputs = 2, scan_input_axes = [0, 1], scan_input_directions = [0, 1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = body (float[4] s, float[4] a, float[4] b) => (float[4] u, float[4] v) {
        d = Sub (s, a) u = MatMul (d, w) v = Mul (u, b)
    }>"""
    compare(graph(body, "float[4] last, float[4, ?] y"), *FEEDS)


def test_sequences():
    body = """rows = SplitToSequence <keepdims = 0> (x) n = SequenceLength (rows) last = Sub (n, one)
    a = SequenceAt (rows, last) more = SequenceInsert (rows, a, zero) fewer = SequenceErase (more)
    y = ConcatFromSequence <axis = 1, new_axis = 1> (fewer)
    parts = SplitToSequence <axis = 1> (x, three) p = SequenceAt (parts, one)
    pair = SequenceConstruct (p, x) z = ConcatFromSequence <axis = -1> (pair)"""
    compare(graph(body, "float[?, ?] y, float[?, ?] z"), *FEEDS[:3])


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        rows = []
        for i in range(x.shape[0]):
            row = self.layer(x[i])
            rows.append(row if bool(row.sum() > 0) else -row)
        return torch.stack(rows)


@pytest.mark.filterwarnings("ignore")
def test_what_torchscript_exports():
    torch.manual_seed(0)
    file, options = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "dynamo": False}
    torch.onnx.export(torch.jit.script(Scripted()), (torch.zeros(3, 4),), file, **options)
    model, session = pm.load_onnx(file.getvalue()), zoo.session(file.getvalue())
    for feed in FEEDS[:3]:
        assert zoo.error_of(model.run(None, feed), session.run(None, feed)) < 1e-5


@pytest.mark.needs
def test_a_loop_runs_in_float16():
    data = graph(RECURRENCE).SerializeToString()
    model, session = pm.load_onnx(data, "float16"), zoo.session(data)
    for feed in FEEDS[:2]:
        assert zoo.error_of(model.run(None, feed), session.run(None, feed)) < 1e-2


def test_what_is_wrong_inside_a_graph_is_named_at_load():
    with pytest.raises(ValueError, match=r"other::Strange: node 'body#1/Strange_4'"):
        pm.load_onnx(graph(RECURRENCE.replace("Tanh", "other.Strange")).SerializeToString())
    with pytest.raises(ValueError, match="Loop whose inputs, outputs or attributes do not fit its graph"):
        pm.load_onnx(graph(RECURRENCE.replace("yes, h0", "yes")).SerializeToString())
    with pytest.raises(ValueError, match="reads 'nowhere', which nothing before it makes"):
        pm.load_onnx(graph(RECURRENCE.replace("(h1, w)", "(h1, nowhere)")).SerializeToString())


def test_a_sequence_in_place_of_a_tensor_is_named():
    model = load("(float[2] x) => (float[2] y) { s = SequenceConstruct (x) y = Transpose (s) }")
    with pytest.raises(TypeError, match=r"Transpose.*needs a tensor, not a sequence"):
        model.run(None, {"x": images(2)})
