"""A captured step of GroupQueryAttention whose mask is a Matrix moves only its new rows, and its caches are values."""

import pickle

import numpy as np
import onnx
import pytest
import zoo
from graphs import counted
from single_nodes import floats

import helpers
import pumice as pm
from pumice.engine.hooks.context import observe
from pumice.engine.hooks.hook import Hook
from pumice.ml.transforms.cache_logs import log_of

pytestmark = pytest.mark.host
LAYERS, SIZE = 2, 16
ROW = 2 * SIZE  # the elements that one token adds to a cache


@pytest.fixture(autouse=True)
def symbolic_sizes_must_work(monkeypatch):
    monkeypatch.setenv("PUMICE_STRICT_SIZES", "1")


def decoder(kind="float", details="", total="Cast <to = 6> (width)"):
    """From tokens, a mask and the pasts to a result and the presents, with the lengths that exporters derive."""
    caches = [f"{side}{i}" for i in range(LAYERS) for side in "kv"]
    pasts, presents = (", ".join(f"{kind}[B, 2, ?, {SIZE}] {when}_{x}" for x in caches) for when in ("past", "now"))
    layers = " ".join(
        f"""in{i} = Concat <axis = 2> (x{i}, x0) x{i + 1}, now_k{i}, now_v{i} = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1 {details}>
            (in{i}, "", "", past_k{i}, past_v{i}, lasts, total, cos, sin)"""
        for i in range(LAYERS)
    )
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        step ({kind}[B, N, 64] x0, int64[B, T] mask, {pasts}) => ({kind}[B, N, 64] x{LAYERS}, {presents})
        <int64[1] one = {{1}}> {{
            counts = ReduceSum <keepdims = 0> (mask, one) ends = Sub (counts, one) lasts = Cast <to = 6> (ends)
            shape = Shape (mask) width = Gather (shape, one) most = ReduceMax (counts) total = {total} {layers} }}""")
    for turn in (np.cos, np.sin):
        angles = turn(floats(200, 8)).astype("float32" if kind == "float" else kind)
        model.graph.initializer.append(onnx.numpy_helper.from_array(angles, turn.__name__))
    return model.SerializeToString()


class Steps:
    """A state is a pair: our caches and onnxruntime's. Each is checked at the end, when later steps have run."""

    def __init__(self, data, dtype=None, tolerance=2e-5, wrap=counted):
        self.model, self.session, self.tolerance, self.held = (
            pm.load_onnx(data, dtype),
            zoo.session(data),
            tolerance,
            [],
        )
        self.dtype = self.model.get_inputs()[0].dtype
        self.step, self.recordings = wrap(lambda x, mask, caches: self.model(x, mask, *caches))

    def empty(self, batch, spare=0):
        caches = [np.full((batch, 2, spare, SIZE), np.nan, self.dtype)] * 2 * LAYERS
        return list(map(pm.matrix, caches)), caches

    def __call__(self, state, lengths, new=1, total=None):
        """`lengths` has each row's count of tokens, with the new ones."""
        x = zoo.images(len(lengths), new, 64, seed=len(self.held)).astype(self.dtype)
        mask = (np.arange(total or max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        with pm.no_grad():
            got = self.step(pm.matrix(x), pm.matrix(mask), state[0])
        names = [value.name for value in self.model.get_inputs()]
        want = self.session.run(None, dict(zip(names, [x, mask, *state[1]], strict=True)))
        first = 0 if new < max(lengths) or min(lengths) == new else 1  # A prompt's padding gives nothing of use.
        self.held.append((got[first:], want[first:]))
        return list(got[1:]), want[1:]

    def started(self, batch=1):
        state = self(self.empty(batch), [4] * batch, 4)
        for n in range(5, 9):
            state = self(state, [n] * batch)
        return state

    def check(self):
        for got, want in self.held:
            assert zoo.error_of([y.numpy() for y in got], want) <= self.tolerance


class Written(Hook):
    """Counts the bytes that copies and operators write on the device."""

    stepwise, bytes = False, 0

    def copied(self, queue, source, target, size):
        self.bytes += size if source is not None else 0

    def launched(self, queue, plan, addresses, origins):
        self.bytes += plan.bytes

    def ran(self, queue, part):
        self.bytes += sum(y.spec.size * y.dtype.itemsize for launch in part.launches for y in launch.outputs)


def not_captured(fn):
    return fn, []


@pytest.mark.parametrize(
    ("prompts", "spare", "file", "options"),
    [
        ([5], 0, {}, {}),
        ([5, 2], 0, {}, {}),
        ([5, 3], 50, {"details": ", local_window_size = 6, softcap = 3.0"}, {}),
        ([5, 2], 0, {"total": "Cast <to = 6> (most)"}, {"wrap": not_captured}),  # The host reads that between stages.
        pytest.param([5, 2], 0, {"kind": "float16"}, {"tolerance": 1e-2}, marks=pytest.mark.needs),
        pytest.param([5, 2], 0, {}, {"dtype": "float16", "tolerance": 1e-2}, marks=pytest.mark.needs),
    ],
)
def test_steps_move_only_their_rows_and_record_nothing(prompts, spare, file, options):
    steps, written = Steps(decoder(**file), **options), []
    state = steps(steps.empty(len(prompts), spare), prompts, 5)
    for i in range(1, 41):
        with observe(Written()) as hook:
            state = steps(state, [n + i for n in prompts])
        written.append(hook.bytes)
    growth = 35 * len(prompts) * ROW * steps.dtype.itemsize  # of each cache
    assert max(written[5:]) - written[4] < growth and written[-1] < 4 * LAYERS * growth
    assert len(steps.recordings) <= 4 and len(list(steps.model.graphs())) <= 8
    steps.check()


def test_layers_share_the_work_on_places():
    steps = Steps(decoder())
    steps.started(2)
    assert str(next(steps.step.graphs()).graph).count("scatter") == 1


def test_rewinding_branching_and_skipping():
    steps = Steps(decoder(details=", local_window_size = 7"))
    fork = steps(steps.started(), [9])
    one, other = steps(steps(fork, [10]), [11]), steps(fork, [12], 3)
    one = steps(steps(one, [6]), [7])
    one = steps(steps(one, [11]), [12])  # The rows that were taken back are zeros now.
    steps(steps(one, [3], 3), [4])  # a new prompt
    steps(steps(other, [13]), [14])
    steps.check()


def test_a_log_drops_the_rows_that_were_replaced():
    steps = Steps(decoder())
    state = steps.started()
    for _ in range(40):
        state = steps(state, [8], 6)
    assert log_of(state[0][0]).rows.shape[2] < 100 and len(steps.recordings) <= 8
    steps.check()


def test_a_cache_is_an_ordinary_matrix():
    steps = Steps(decoder())
    (key, value, *rest), want = state = steps.started()
    assert (key.shape, key.ndim, key.size, key.dtype) == (want[0].shape, 4, want[0].size, "float32") and log_of(key)
    steps(state, [9])
    helpers.assert_close(pm.capture(lambda x: x * 2)(key), want[0] * 2)
    helpers.assert_close(pickle.loads(pickle.dumps(rest[0])), want[2])
    key[:, :, 2], want[0][:, :, 2] = 3, 3
    steps(steps(state, [9]), [10])
    value.requires_grad = True
    pm.capture(lambda x: (x * 2).sum().backward())(value)
    assert (value.grad.numpy() == 2).all()
    steps.check()


def written(x):
    x[:, :, 1] = 5
    return x + 1


def flagged(x):
    x.requires_grad = True


def assigned(x):
    x += 1


@pytest.mark.parametrize("fn", [written, assigned, lambda x: x, lambda x: x[:, :, 1:], flagged])
def test_a_capture_may_write_a_cache_or_give_it_back(fn):
    steps, fast = Steps(decoder()), pm.capture(fn)
    ours, theirs = steps.started()
    for cache, plain in zip(ours[:2], map(pm.matrix, theirs), strict=False):
        got, want = fast(cache), fn(plain)
        assert (got is cache, cache.requires_grad) == (want is plain, plain.requires_grad)
        if want is not None:
            helpers.assert_close(got, want.numpy())
            got.detach()[...], want.detach()[...] = 7, 7
        helpers.assert_close(cache, plain.numpy())


def test_a_capture_may_write_its_argument_under_another_name():
    (cache, *_), _ = Steps(decoder()).started()

    def clear(x):
        cache[...] = 0
        return x + 1

    assert (pm.capture(clear)(cache).numpy() == 1).all()


def test_a_capture_may_read_write_and_store_the_caches_that_it_makes():
    def wrap(fn):
        def step(x, mask, caches):
            y, *caches[:] = fn(x, mask, caches)
            caches[0][:, :, 0] = 1
            return y, caches[1][:, :, -1], caches[2].sum()

        return pm.capture(step), step

    steps = Steps(decoder(), wrap=wrap)
    fast, slow, x = steps.step, steps.recordings, pm.matrix(floats(2, 1, 64))
    ours, theirs = (steps.empty(2)[0] for _ in range(2))
    for n in range(1, 7):
        mask = pm.matrix([[1] * n, [1] * (n - 1) + [n == 1]], "int64")
        with pm.no_grad():
            results = fast(x, mask, ours), slow(x, mask, theirs)
        for got, want in zip(*results, strict=True):
            helpers.assert_close(got, want.numpy(), 2e-5)
            got[...], want[...] = 2, 2
    for got, want in zip(ours, theirs, strict=True):
        helpers.assert_close(got, want.numpy(), 2e-5)


def test_pasts_of_two_lengths_are_refused():
    steps = Steps(decoder())
    caches = [pm.zeros((1, 2, n, SIZE)) for n in (3, 2, 3, 3)]
    with pytest.raises(ValueError, match="past_key and past_value must agree"):
        steps((caches, None), [4])
