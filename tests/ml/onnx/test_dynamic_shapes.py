"""Unseen shapes run from dynamic graphs, with onnxruntime's results, no node in Python and no new kernel."""

import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zoo
from onnx_graphs import labels, load, proto

import helpers
import pumice as pm
from benchmarks import networks
from pumice.engine.passes import memory
from pumice.engine.runtime import commands, region, specialization
from pumice.ml.kernels import tiles, winograd, winograd_fused
from pumice.ml.onnx import interpreter

INTS = "<int64 zero = {0}, int64 one = {1}, int64[1] z = {0}, int64[1] o = {1}, int64[1] end = {9223372036854775807}>"
SCALED = "(float[N, 4] x) => (float[N, 4] y) { p = Mul (x, w) y = Relu (p) }"
W = np.float32([1, 2, 3, 4])
# Each takes x [N, M], and has the weight `table`.
GRAPHS = {
    "sizes in floats": """s = Shape (x) f = Cast <to = 1> (s) r = Sqrt (f) k = Gather (r, one) scaled = Div (x, k)
        up = Ceil (r) new = Cast <to = 7> (up) part = Slice (scaled, z, o) n = Gather (new, o)
        y = Slice (part, z, n, o)""",
    "positions": """s = Shape (x) m = Gather (s, one) r = Range (zero, m, one) rows = Gather (table, r)
        last = Sub (m, one) tail = Gather <axis = 1> (x, last) col = Unsqueeze (tail, o) p = MatMul (x, rows)
        y = Add (p, col)""",
    "attention": """t = Transpose (x) a = MatMul (x, t) b = Softmax (a) c = MatMul (b, x) d = CumSum (c, one)
        e = ReduceMean (d, o) y = Sub (d, e)""",
    "skew": """s = Shape (x) n = Gather (s, z) m = Gather (s, o) all = ReduceProd (s) flat = Reshape (x, all)
        pads = Concat <axis = 0> (z, n) longer = Pad (flat, pads) wider = Add (m, o)
        shape = Concat <axis = 0> (n, wider)
        skewed = Reshape (longer, shape) half = Div (m, two) right = Slice (skewed, half, end, o)
        back = Slice (right, end, z, o, minus) ones = ConstantOfShape <value = float[1] {1}> (s)
        y = Concat <axis = 1> (back, ones, x)""",
    "cut": """s = Shape (x) m = Gather (s, one) r = Range (zero, m, one) places = Cast <to = 1> (r)
        moved = Add (x, places)
        large = Greater (moved, places) at = NonZero (large) rows = Transpose (at) kept = GatherND (moved, rows)
        y = Concat <axis = 0> (kept, places)""",
}


class Runs:
    """A model beside onnxruntime, which counts the calls that went node by node or recorded."""

    def __init__(self, source, monkeypatch, dtype=None):
        self.model, self.session, self.slow = pm.load_onnx(source, dtype), zoo.session(source), 0
        run = interpreter.Interpreter.run

        def counted(one, some, values):
            self.slow += bool(some)
            run(one, some, values)

        monkeypatch.setattr(interpreter.Interpreter, "run", counted)

    def check(self, *shapes, tolerance=1e-5):
        """Returns how many stages were slow, and how many kernels were new."""
        slow, kernels = self.slow, len(self.model.engine.pipelines.built)
        for shape in shapes:
            feed = {"x": zoo.images(*shape)}
            assert zoo.error_of(self.model.run(None, feed), self.session.run(None, feed)) <= tolerance, shape
        return self.slow - slow, len(self.model.engine.pipelines.built) - kernels


def small_graph(name):
    constants = {"table": zoo.images(300, 3), "two": np.array([2]), "minus": np.array([-1])}
    rank = "?" if name == "cut" else "?, ?"
    return proto(f"(float[N, M] x) => (float[{rank}] y) {INTS} {{ {GRAPHS[name]} }}", **constants).SerializeToString()


def kept(model):
    return [graph for graph in model.graphs() if graph.is_dynamic]


def rows(n):
    return {"x": np.ones((n, 4), np.float32)}


@pytest.mark.parametrize("name", GRAPHS)
def test_one_dynamic_graph_serves_unseen_sizes_aligned_or_not(name, monkeypatch):
    runs = Runs(small_graph(name), monkeypatch)
    runs.check((9, 21), (24, 32))
    sizes = np.random.default_rng(0).integers(6, 48, (12, 2)).tolist()
    assert runs.check(*sizes, (32, 32), (16, 64), (64, 17)) == (0, 0)


@pytest.mark.host
@pytest.mark.parametrize("name", GRAPHS if helpers.FULL else ["positions", "cut"])
def test_sizes_that_a_dynamic_graph_does_not_hold_for_are_right_too(name, monkeypatch):
    runs = Runs(small_graph(name), monkeypatch)
    runs.check((9, 21), (24, 32), (1, 5), (2, 2), (5, 1), (1, 7), (1, 1), (1, 9), (3, 290))
    if name == "cut":
        runs.check((0, 4), (0, 5))


@pytest.mark.host
def test_sizes_that_were_equal_may_come_apart_and_broadcast():
    model = load("(float[N] a, float[M] b) => (float[?] y) { y = Sub (a, b) }")
    for n, m in (3, 3), (5, 5), (7, 7), (6, 1), (1, 6), (8, 1), (9, 9):
        a, b = zoo.images(n), zoo.images(m, seed=1)
        np.testing.assert_array_equal(model.run(None, {"a": a, "b": b})[0], a - b)
    with pytest.raises(ValueError, match=r"Sub.*do not broadcast"):
        model.run(None, {"a": zoo.images(4), "b": zoo.images(5)})


@pytest.mark.host
def test_a_position_past_its_table_is_still_an_error(monkeypatch):
    runs = Runs(small_graph("positions"), monkeypatch)
    runs.check((9, 200), (24, 220))
    assert runs.check((9, 300)) == (0, 0)
    with pytest.raises(ValueError, match="300"):
        runs.model.run(None, {"x": zoo.images(9, 301)})


@pytest.mark.host
@pytest.mark.parametrize("kind", ["cpu", "discrete"] if helpers.FULL else ["cpu"])
def test_a_u_net_takes_photos_of_any_size_from_one_dynamic_graph(kind, use, tmp_path, monkeypatch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Conv2d(3, 32, 3, padding=1), torch.nn.Conv2d(64, 32, 3, padding=1)

        def forward(self, x):
            skip, functional = self.first(x).relu(), torch.nn.functional
            up = functional.interpolate(functional.max_pool2d(skip, 2), scale_factor=2.0, mode="bilinear")
            up = functional.pad(up, (0, skip.shape[3] - up.shape[3], 0, skip.shape[2] - up.shape[2]))
            return self.last(torch.cat([up, skip], 1))

    monkeypatch.setattr(winograd, "MAX_SCRATCH", 1 << 19)  # so that it takes several rounds
    use(helpers.engine_like(kind))
    runs = Runs(zoo.export(zoo.seeded(Net), zoo.images(1, 3, 16, 16), tmp_path / "net.onnx", False), monkeypatch)
    runs.check((1, 3, 32, 47), (1, 3, 40, 44), tolerance=1e-4)
    assert runs.check(*((1, 3, h, w) for h, w in [(33, 40), (48, 48), (29, 57), (64, 31)]), tolerance=1e-4) == (0, 0)


@pytest.mark.host
def test_fused_winograd_and_shares_take_their_sizes_from_a_dynamic_graph(use, tmp_path, monkeypatch):
    use(engine := helpers.engine_like())
    widths = itertools.pairwise((16, 16, 3))
    net = zoo.seeded(lambda: torch.nn.Sequential(*(torch.nn.Conv2d(a, b, 3, padding=1) for a, b in widths)))
    with helpers.forced(helpers.winograd("fused"), "conv_thin/shares"):
        runs = Runs(zoo.export(net, zoo.images(1, 16, 8, 8), tmp_path / "net.onnx", False), monkeypatch)
        runs.check((1, 16, 32, 47), (1, 16, 40, 44), tolerance=1e-4)
        assert runs.check((1, 16, 33, 40), (1, 16, 64, 31), tolerance=1e-4) == (0, 0)
    used = {kernel.name for kernel in engine.pipelines.built}
    assert "thin" in used and ("winograd_fused" in used) == winograd_fused.can_run(engine.device, 16)


@pytest.mark.host
@pytest.mark.download
def test_piper_matches_onnxruntime_captured_and_from_dynamic_graphs(monkeypatch):
    path, feed = zoo.piper()
    runs = Runs(path, monkeypatch)
    for i, n in enumerate((15, 11, 12)):
        feed |= {"input": zoo.piper()[1]["input"][:, :n], "input_lengths": np.array([n])}
        slow = runs.slow
        assert zoo.error_of(runs.model.run(None, feed), runs.session.run(None, feed)) < 1e-3
        assert (runs.slow == slow) == (i > 1)
    assert len(kept(runs.model)) == 5  # stages


@pytest.mark.host
def test_results_own_their_memory_and_inputs_may_be_any_view():
    model = load("(float[N, M] x) => (float[N, M] x, float[N, M] y, float[4] w) { y = Neg (x) }", w=W)
    whole = zoo.images(9, 12)
    picks = [np.s_[:2, :3], np.s_[:4, :5], np.s_[1:, ::2], np.s_[::-1, 3:], np.s_[:, :]]
    with pm.no_grad():
        results = [model(pm.matrix(whole)[pick]) for pick in picks] + [model(pm.matrix(whole).T)]
        results[-2][2].copy_(0)
    assert kept(model) and next(model.parameters()).tolist() == W.tolist()
    for (x, y, _), want in zip(results, [*(whole[pick] for pick in picks), whole.T], strict=True):
        np.testing.assert_array_equal([x.numpy(), y.numpy()], [want, -want])


@pytest.mark.host
def test_a_dynamic_graph_sees_new_weights_and_new_plans_and_draws_new_noise(engine):
    text = """(float[N, 4] x) => (float[N, 4] y, float[N, 4] noise) {
        n = Neg (w) p = MatMul (x, m) y = Mul (p, n) noise = RandomNormalLike (x) }"""
    model = load(text, w=W, m=np.eye(4, dtype=np.float32))
    noises = [model.run(None, rows(n))[1][0].tolist() for n in (2, 3, 4)]
    assert noises[1] != noises[2]
    (first,) = kept(model)
    with pm.no_grad():
        for parameter in model.parameters():
            parameter *= 2
    assert model.run(None, rows(5))[0][-1].tolist() == (-4 * W).tolist() and kept(model) == [first]
    engine.forget_plans()
    assert model.run(None, rows(6))[0][-1].tolist() == (-4 * W).tolist() and kept(model) != [first]


@pytest.mark.host
def test_an_observer_sees_the_dispatches_of_an_unseen_shape():
    model = load(SCALED, w=W)
    for n in (2, 3):
        model.run(None, rows(n))
    with helpers.checked() as checker:
        model.run(None, rows(4))
    assert kept(model) and labels(checker) == ["mul", "relu"]


@pytest.mark.host
def test_a_shape_that_keeps_coming_is_captured_and_one_that_comes_by_chance_is_not():
    model = load(SCALED, w=W)

    def fixed_after(lengths):
        for n in lengths:
            model.run(None, rows(n))
        return sum(not graph.is_dynamic for graph in model.graphs())

    assert fixed_after([*range(2, 13)] * 14) == 1
    assert fixed_after([20] * specialization.HOT) == 2
    assert fixed_after([30, 31, 32] * specialization.HOT) == 5


@pytest.mark.host
def test_far_sizes_earn_a_dynamic_graph_of_their_own(monkeypatch):
    monkeypatch.setattr(specialization, "FAR_CALLS", 4)
    monkeypatch.setattr(specialization, "_LITTLE_WORK", 1)
    model, counts = load(SCALED, w=W), []
    for n in (100, 101, *range(800, 809), 102, *range(30_000, 30_005)):
        assert model.run(None, rows(n))[0][-1].tolist() == W.tolist()
        counts.append(len(kept(model)))
    assert counts == [0] + [1] * 4 + [2] * 7 + [3] * 5


@pytest.mark.host
def test_a_stage_that_no_dynamic_graph_suits_is_tried_ever_less_often(monkeypatch):
    text = f"""(float[N] x) => (float[?] y) {INTS} {{ n = Size (x) r = Range (zero, n, one) total = ReduceSum (r)
        shape = Concat <axis = 0> (total, o) y2 = Expand (w, shape) y = ReduceSum <keepdims = 0> (y2, o) }}"""
    runs = Runs(proto(text, w=W).SerializeToString(), monkeypatch)
    runs.check(*((n,) for n in range(2, 40)))
    assert len(kept(runs.model)) == specialization.FREE_TRIES + 4  # after 2, 4, 8 and 16 more misses


@pytest.mark.host
def test_long_work_is_submitted_in_parts(engine, monkeypatch):
    runs = Runs(small_graph("attention"), monkeypatch)
    runs.check((9, 21), (24, 32))
    monkeypatch.setattr(commands, "SUBMIT_SECONDS", 0)
    submitted = engine.queue.submitted
    assert runs.check((25, 31)) == (0, 0) and engine.queue.submitted - submitted > 6
    monkeypatch.setattr(region, "SUBMIT_SECONDS", 0)  # a single launch is too long now
    assert runs.check((26, 31))[0] == 0


@pytest.mark.host
def test_a_dynamic_graph_reaches_paged_tensors(use, monkeypatch):
    use(helpers.engine_like(binding_range=1 << 16))
    runs = Runs(proto("(float[N] x) => (float[N] y) { y = Neg (x) }").SerializeToString(), monkeypatch)
    runs.check((20_000,), (24_000,))
    assert runs.check((17_001,), (32_000,)) == (0, 0)
    assert runs.check((9000,))[0] == 1


@pytest.mark.host
def test_a_dynamic_graph_keeps_no_memory_and_takes_little_more_than_is_live(tmp_path):
    path = zoo.export(networks.rrdb(torch.nn, torch.cat, 1, 4, 4).eval(), zoo.images(1, 3, 8, 8), tmp_path / "m", False)
    model = pm.load_onnx(path)
    for side in (8, 10):
        model.run(None, {"x": zoo.images(1, 3, side, side + 1)})
    used, sizes, allocate = model.engine.memory().used, [], model.engine.allocate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.engine, "allocate", lambda size: [sizes.append(size), allocate(size)][1])
        model.run(None, {"x": zoo.images(1, 3, 20, 18)})
    assert model.engine.memory().used == used
    assert sum(sizes) <= 1.3 * (4 + 4 + 3) * 4 * 80 * 72


@pytest.mark.host
@pytest.mark.parametrize("limit", [None, 40 << 20])
def test_rising_sizes_seldom_grow_the_pool(limit, monkeypatch):
    with pm.Engine(memory_limit=limit) as engine, pm.no_grad():
        model = load(
            "(float[N, 1] x) => (float[N, 1] y) { p = Mul (x, w) y = ReduceMax <axes = [1]> (p) }",
            13,
            w=np.ones(256, np.float32),
        )
        blocks, allocate = [], engine.queue.allocate_block
        monkeypatch.setattr(
            engine.queue, "allocate_block", lambda size, **how: blocks.append(size) or allocate(size, **how)
        )
        for n in range(8000, 24_000, 500):
            assert model(pm.ones((n, 1))).sum().item() == n
        assert len(kept(model)) == 1 and (limit or len(blocks) < 16)


@pytest.mark.host
def test_kernels_scratch_does_not_take_a_models_memory_far_above_its_live_tensors(tmp_path, monkeypatch):
    widths = itertools.pairwise((3, 32, 32, 3))  # in the middle, Winograd's planes are 2.25 times x and y
    net = zoo.seeded(lambda: torch.nn.Sequential(*(torch.nn.Conv2d(a, b, 3, padding=1) for a, b in widths)))
    monkeypatch.setattr(winograd, "_LEAST_ROUND", 16)
    monkeypatch.setattr(memory, "_LEAST_WORKSPACE", 0)
    runs = Runs(zoo.export(net, zoo.images(1, 3, 8, 8), tmp_path / "net.onnx", False), monkeypatch)
    runs.check((1, 3, 64, 64), tolerance=1e-4)
    (graph,) = runs.model.graphs()
    assert "winograd_in" in {dispatch.kernel.name for launch in graph.launches for dispatch in launch.plan.dispatches}
    assert sum(arena.nbytes for arena in graph.arenas) <= 1.3 * 2 * 32 * 64 * 64 * 4


@pytest.mark.host
def test_a_product_splits_its_depth_less_where_there_is_little_room(engine):
    device = dataclasses.replace(engine.device, kind="discrete", units=132)
    product = tiles.GemmProblem(196, 256, 2304, 1, 4, False)
    ranked, part = tiles.rank(product, device), 196 * 256 * 4
    assert ranked[0].splits(product, device) > 3
    for most in (1, 3):
        assert max(one.splits(product, device) for one in tiles.within(most * part, ranked, product, device)) <= most


@pytest.mark.host
def test_threads_share_dynamic_graphs():
    data = small_graph("cut")
    model, session = pm.load_onnx(data), zoo.session(data)

    def work(seed):
        for shape in np.random.default_rng(seed).integers(6, 20, (10, 2)):
            feed = {"x": zoo.images(*shape, seed=seed)}
            assert zoo.error_of(model.run(None, feed), session.run(None, feed)) < 1e-6

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert kept(model)
