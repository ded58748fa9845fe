"""pm.capture does what the function does, on every call, or says why it cannot."""

import collections
import concurrent.futures
import dataclasses
import functools
import gc
import math
import types

import numpy as np
import pytest
from graphs import counted
from programs import random_program

import helpers
import pumice as pm

GAIN = 2.0


def vector(*values, **options):
    return pm.matrix(np.array(values, "float32"), **options)


def labels(captured):
    return [launch.plan.label for launch in list(captured.graphs())[-1].launches]


@pytest.mark.host
def test_each_signature_is_recorded_once():
    fast, recordings = counted(lambda x, k=1: x * k)
    square = np.arange(4, dtype="int32").reshape(2, 2)
    calls = [
        lambda: fast(pm.matrix(square)),
        lambda: fast(pm.matrix(square[:1])),
        lambda: fast(pm.matrix(square).T),
        lambda: fast(pm.matrix(square, "float32")),
        lambda: fast(pm.matrix(square, "float32", requires_grad=True)),
        pm.no_grad()(lambda: fast(pm.matrix(square))),
        lambda: fast(pm.matrix(square), 1),
        lambda: fast(pm.matrix(square), 1.0),
        lambda: fast(pm.matrix(square), k=3),
    ]
    wanted = [square, square[:1], square.T, *[square] * 5, square * 3]
    for turn in range(2):
        for number, (call, values) in enumerate(zip(calls, wanted, strict=True), 1):
            np.testing.assert_array_equal(call().numpy(), values)
            assert len(recordings) == (len(calls) if turn else number)


def test_results_stay_valid_after_later_calls():
    fast = pm.capture(lambda x: x + 1)
    results = [fast(vector(i, -i)) for i in range(40)]
    results[0].copy_(0)
    assert [y.tolist() for y in results[1:]] == [[i + 1, 1 - i] for i in range(1, 40)]


def test_results_share_memory_where_the_eager_ones_do():
    kept = vector(7, 7)
    fast = pm.capture(lambda x: (x, x[1:], kept, kept[:1], (y := x + 1), y[:2], x + 1))
    for _ in range(2):
        x = vector(0, 1, 2, 3)[1:]
        same, tail, outer, head, y, part, twin = fast(x)
        assert same is x and outer is kept
        for view in (tail, head, part):
            view.copy_(9)
        assert [one.tolist() for one in (x, kept, y, twin)] == [[1, 9, 9], [9, 7], [9, 9, 4], [2, 3, 4]]


@pytest.mark.parametrize("copy", [pm.Matrix.contiguous, lambda x: x.reshape(-1)])
def test_a_copy_of_a_strided_argument_is_not_the_argument(copy):
    def double(x):
        y = copy(x)
        y *= 2
        return y

    fast, z = pm.capture(double), pm.ones((2, 4))
    assert fast(z[:, :2]).sum().item() == 8 and z.sum().item() == 8
    assert fast(z).sum().item() == 16 and z.sum().item() == 16
    assert fast(z[:, 2:]).sum().item() == 16 and z.sum().item() == 16


def test_a_write_is_seen_under_every_name_of_its_memory():
    x = vector(1, 2)
    assert pm.capture(lambda a, b: a.copy_(a + 1) + b)(x, x.detach()).tolist() == [4, 6]
    assert pm.capture(lambda a: x.copy_(x + 1) + a)(x).tolist() == [6, 8]


def test_a_kept_grad_is_not_overwritten_and_one_that_is_dropped_leaves_its_memory():
    w = vector(1, 2, requires_grad=True)

    @pm.capture
    def step(x):
        w.grad = None
        (w * x).sum().backward()

    kept, addresses = [], set()
    for i in range(12):
        step(vector(i, 1))
        kept.append(w.grad)
    assert [grad.tolist() for grad in kept] == [[i, 1] for i in range(12)]
    for i in range(3):
        step(vector(i, 1))
        addresses.add(w.grad._view.address)
    assert len(addresses) == 1


def test_gradients_accumulate_over_calls():
    w = pm.matrix(np.ones(5, "float32"), requires_grad=True)
    micro = pm.capture(lambda x: (w * x).sum().backward())
    for call in (1, 2, 3):
        micro(pm.ones((5,)))
        assert w.grad.tolist() == [call] * 5


@pytest.mark.host
def test_a_matrix_that_the_function_leaves_behind_shows_the_latest_call():
    class Holder:
        @pm.capture
        def run(self, x):
            self.doubled, self.given = x * 2, x

    holder = Holder()
    for n in (2, 2, 3, 4, 5):
        holder.run(pm.full(n, float(n)))
        assert (holder.doubled.tolist(), holder.given.tolist()) == ([2 * n] * n, [n] * n)


@pytest.mark.host
def test_arguments_and_results_may_be_nested():
    Pair = collections.namedtuple("Pair", "low high")
    fast = pm.capture(lambda pair, *, more: {"sum": [pair.low + more["x"][0], None], "pair": Pair(pair.high, "tag")})
    for i in range(2):
        result = fast(Pair(vector(i, 1), vector(5, i)), more={"x": [vector(1, 1)]})
        assert (result["sum"][0].tolist(), result["sum"][1]) == ([i + 1, 2], None)
        assert (result["pair"].low.tolist(), result["pair"].high) == ([5, i], "tag")


def test_each_call_has_its_effects_once():
    count, given = vector(0, 0), vector(0, 0, 0, 0)

    @pm.capture
    def step(x):
        count.copy_(count + 1)
        x += count
        fresh = vector(10, 10)
        fresh += count
        return fresh

    for call in (1, 2, 3):
        assert step(given[::2]).tolist() == [10 + call] * 2
        assert count.tolist() == [call] * 2
    assert given.tolist() == [6, 0, 6, 0]


def test_a_captured_function_may_call_another():
    inner = pm.capture(lambda x: x * 2)
    outer = pm.capture(lambda x: inner(inner(x) + 1))
    assert [outer(vector(i, 0)).tolist() for i in (1, 2)] == [[6, 2], [10, 2]]
    assert len(labels(outer)) == 1


def test_grads_add_up_and_reset_as_in_eager_calls():
    w = vector(1, 2, requires_grad=True)
    fast, recordings = counted(lambda x: (w * x).sum().backward())
    for _ in range(2):
        w.grad = None
        for call in (1, 2, 3):
            x = vector(3, call, requires_grad=True)
            fast(x)
            assert w.grad.tolist() == [3 * call, sum(range(call + 1))]
            assert x.grad.tolist() == [1, 2]
    (w * 10).sum().backward()
    fast(vector(1, 1, requires_grad=True))
    assert w.grad.tolist() == [20, 17]
    assert len(recordings) == 2


def test_a_grad_from_outside_is_read_afresh_on_each_call():
    w = vector(0, 0, requires_grad=True)

    @pm.capture
    def descend():
        w.detach().copy_(w.detach() - w.grad)
        w.grad = None

    for slope in (1, 10, 100):
        (w * slope).sum().backward()
        descend()
        assert w.grad is None
    assert w.tolist() == [-111, -111]


@pytest.mark.host
@pytest.mark.parametrize("read", [pm.Matrix.numpy, pm.Matrix.item, bool, float, np.asarray, "{:.1f}".format])
def test_reading_on_the_host_is_an_error_and_has_no_effects(read):
    count = vector(0)

    def step(x):
        count.copy_(count + 1)
        return read(x + 1)

    with pytest.raises(pm.CaptureError, match="cannot be read on the host inside"):
        pm.capture(step)(vector(1))
    assert count.item() == 0


@pytest.mark.host
def test_backward_cannot_cross_the_edge_of_a_capture():
    w = vector(1, 2, requires_grad=True)
    with pytest.raises(pm.CaptureError, match="from outside"):
        pm.capture(lambda x: x * w)(vector(3, 4)).sum().backward()
    with pytest.raises(pm.CaptureError, match="captured function"):
        pm.capture(lambda x: x.sum().backward())(w * 2)
    assert w.grad is None


@pytest.mark.host
def test_a_matrix_from_a_failed_capture_has_no_values():
    leaked = []

    def fail(x):
        leaked.append(x + 1)
        raise KeyError

    with pytest.raises(KeyError):
        pm.capture(fail)(vector(1))
    for use in (pm.Matrix.numpy, pm.relu, pm.capture(pm.relu), lambda x: pm.capture(lambda: x)()):
        with pytest.raises(pm.CaptureError, match="has no values"):
            use(leaked[0])


@pytest.mark.host
def test_what_a_replay_cannot_do_is_refused():
    state, x = {"total": vector(0, 0)}, vector(1, 2)
    with pytest.raises(pm.CaptureError, match="update it in place"):
        pm.capture(lambda: state.update(total=state["total"] + 1))()
    with pytest.raises(ValueError, match="nested too deeply"):
        pm.capture(lambda a: a)(functools.reduce(lambda inner, _: [inner], range(5000), x))
    with pytest.raises(TypeError, match=r"pm\.matrix"):
        pm.capture(lambda a: a)(np.ones(2))
    with pytest.raises(TypeError, match="must be a function"):
        pm.capture(3)
    assert x.tolist() == [1, 2]


@pytest.mark.host
def test_containers_keep_their_types():
    class Box:
        def __init__(self, value):
            self.value = value

    @dataclasses.dataclass(slots=True)
    class Pair:
        low: pm.Matrix
        rest: collections.OrderedDict

    def fn(pair):
        assert type(pair.rest) is collections.OrderedDict
        return Box([Pair(pair.low + 1, collections.OrderedDict(b=pair.rest["a"] * 2))]), collections.defaultdict(list)

    fast = pm.capture(fn)
    results = [fast(Pair(vector(i), collections.OrderedDict(a=vector(i)))) for i in (1, 2)]
    for i, (box, empty) in enumerate(results, 1):
        assert (type(box), type(pair := box.value[0]), type(pair.rest)) == (Box, Pair, collections.OrderedDict)
        assert (pair.low.item(), pair.rest["b"].item(), empty["new"]) == (i + 1, 2 * i, [])


@pytest.mark.host
def test_variables_that_the_function_reads_do_not_freeze(monkeypatch):
    first = offset = vector(1, 1)
    scale, recordings = 1.0, 0

    @pm.capture
    def fast(x):
        nonlocal recordings
        recordings += 1
        return x * scale * GAIN + offset

    x = vector(1, 2)
    assert fast(x).tolist() == [3, 5]
    scale = 3.0
    assert fast(x).tolist() == [7, 13]
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    assert fast(x).tolist() == [4, 7]
    offset = first * 0
    assert fast(x).tolist() == [3, 6]
    offset += 5
    scale = float("3")
    assert fast(x).tolist() == [8, 11]
    assert recordings == 4


@pytest.mark.host
def test_a_variable_that_keeps_changing_is_named_once(caplog):
    step = 0
    fast = pm.capture(lambda x: x + step)
    with caplog.at_level("WARNING", "pumice"):
        for step in range(20):
            assert fast(vector(1, 2)).tolist() == [1 + step, 2 + step]
    (message,) = caplog.messages
    assert "whenever step changes" in message


@pytest.mark.host
@pytest.mark.parametrize(
    ("fn", "needs_value"),
    [
        (lambda x: x * len(x), True),
        (lambda x: x * math.sqrt(x.size), True),
        (lambda x: x * np.prod(x.shape), True),
        (lambda x: x * len(list(x)), True),
        (lambda x: x * len(f"{x.size}"), True),
        (lambda x: x * x.shape[0] ** 0.5 * math.prod(x.shape), False),
        (lambda x: x[: math.floor(x.size * 0.7)] * pm.log(pm.matrix(x.size * 1.0)), False),
    ],
)
def test_a_line_that_needs_a_changing_size_is_named_once(fn, needs_value, caplog):
    fast, inputs = pm.capture(fn), [pm.ones(n) for n in range(3, 23)]
    caplog.clear()
    with caplog.at_level("WARNING", "pumice"):
        for x in inputs:
            np.testing.assert_allclose(fast(x), fn(x), rtol=1e-6)
    assert [f"{__file__}:{fn.__code__.co_firstlineno} " in one for one in caplog.messages] == [True] * needs_value
    assert needs_value or len(list(fast.graphs())) <= 3


def test_random_numbers_do_not_freeze():
    fast = pm.capture(lambda: pm.rand(8))
    pm.manual_seed(1)
    drawn = [fast().tolist() for _ in range(3)]
    pm.manual_seed(1)
    assert drawn == [pm.rand(8).tolist() for _ in range(3)]
    assert drawn[0] != drawn[1] != drawn[2]


def block(training):
    random = np.random.default_rng(0)
    x, residual, w, bias, mean, variance = (
        pm.matrix(random.uniform(0.5, 1, shape) * random.choice(signs, shape), "float32", requires_grad=learns)
        for shape, signs, learns in [
            ((2, 8, 6, 6), (-1, 1), False),
            ((2, 6, 6, 8), (-1, 1), training),
            ((8, 8, 3, 3), (-1, 1), training),
            (8, (-1, 1), training),
            (8, (-1, 1), False),
            (8, (1,), False),
        ]
    )

    def forward(x):
        y = pm.batch_norm(pm.conv2d(x, w, padding=1), mean, variance, None, bias)
        return pm.relu(y + residual.permute(0, 3, 1, 2))

    return forward, x, [residual, w, bias, mean, variance]


def test_convolution_norm_residual_and_activation_are_one_launch_that_is_never_stale():
    forward, x, weights = block(training=False)
    fast = pm.capture(forward)
    halve = pm.capture(lambda weight: weight.copy_(weight * 0.5))
    for weight in weights:
        for write in (lambda w=weight: w.copy_(w + 0.25), lambda w=weight: halve(w)):
            before = fast(x).numpy()
            write()
            helpers.assert_close(fast(x), forward(x).numpy())
            assert not np.array_equal(fast(x).numpy(), before)
    assert labels(fast) == ["convert", "conv2d+scale_shift+add+relu"]  # The first makes x channels-last.


def test_fusion_keeps_what_backward_needs():
    grads = []
    for how in (lambda step: step, pm.capture):
        forward, x, weights = block(training=True)
        with helpers.checked():
            how(lambda x, forward=forward: pm.sigmoid(forward(x) * 0.1).sum().backward())(x)
        grads.append([weight.grad.numpy() for weight in weights[:3]])
    for eager, captured in zip(*grads, strict=True):
        helpers.assert_close(captured, eager)


def test_packed_weights_follow_every_kind_of_write(use):
    use(helpers.engine_like("discrete"))
    x, w = pm.ones((1, 8, 6, 6)), pm.ones((8, 8, 3, 3))
    fast, grow = pm.capture(lambda: pm.conv2d(x, w)), pm.capture(lambda: w.copy_(w + 1))
    around = pm.capture(lambda: (pm.conv2d(x, w), w.copy_(w + 1), pm.conv2d(x, w))[::2])
    writes = [lambda: w.copy_(w + 1), grow, grow, lambda: w.permute(1, 0, 2, 3).__iadd__(1), around, around]
    for value, write in enumerate(writes, 2):
        written = write()
        assert (pm.conv2d(x, w).numpy() == 72 * value).all() and (fast().numpy() == 72 * value).all()
    assert [y.numpy().max() for y in written] == [72 * (value - 1), 72 * value]
    assert w._view.storage.prepacked


@pytest.mark.host
@pytest.mark.parametrize("seed", helpers.some(range(400), 6))
def test_random_program_with_views_and_writes_equals_numpy(seed):
    program = random_program(seed, 9)
    arrays = list(np.random.default_rng(seed).integers(0, 5, (4, 4, 4)).astype("float32"))
    given, enclosed = [pm.matrix(a) for a in arrays[:2]], [pm.matrix(a) for a in arrays[2:]]
    fast = pm.capture(lambda *given: program([*given, *enclosed]))
    for turn in range(3):
        for got, wanted in zip([*fast(*given), *given, *enclosed], [*program(arrays), *arrays], strict=True):
            np.testing.assert_array_equal(got.engine.download(got._view), wanted)
        arrays[2 + turn % 2][...] = turn
        enclosed[turn % 2].copy_(turn)


@pytest.mark.host
def test_graphs_are_bounded_and_give_their_memory_back(engine):
    gc.collect()
    before = engine.memory().used
    fast = pm.capture(lambda x, tag: x + 1)
    for size in range(1, 41):
        assert fast(pm.zeros(4 * size), str(size)).tolist() == [1] * 4 * size
    assert len(list(fast.graphs())) == 16
    del fast
    assert engine.memory().used == before


def both(program):
    """What `program(wrap)` gives eagerly must be what it gives with pm.capture."""
    runs = []
    for wrap in (lambda fn: fn, pm.capture):
        pm.manual_seed(0)
        runs.append([np.asarray(value) for value in program(wrap)])
    for eager, captured in zip(*runs, strict=True):
        np.testing.assert_allclose(captured, eager, rtol=1e-4, atol=1e-6)


@pytest.mark.host
@pytest.mark.parametrize("freezes", [False, True])
def test_a_gan_trains_as_it_does_eagerly(freezes):
    def program(wrap):
        maker, judge, recordings = pm.nn.Linear(2, 2), pm.nn.Linear(2, 1), []
        first, second = (pm.optim.SGD(model.parameters(), lr=0.1, momentum=0.5) for model in (judge, maker))

        @wrap
        def step(real):
            recordings.append(None)
            fake = maker(pm.randn(real.shape))
            first.zero_grad()
            (judge(real) - judge(fake.detach())).mean().backward()
            first.step()
            judge.requires_grad_(not freezes)
            second.zero_grad()
            (loss := judge(fake).mean()).backward()
            second.step()
            judge.requires_grad_(True)
            return loss.detach()

        for _ in range(4):
            yield from (step(pm.ones((3, 2))), judge.weight.grad, maker.weight.detach())
        assert len(recordings) == (1 if wrap is pm.capture else 4)

    both(program)


@pytest.mark.host
def test_gradients_accumulate_between_steps_as_they_do_eagerly():
    def program(wrap):
        model, kept = pm.nn.Linear(2, 1), []
        optimizer = pm.optim.SGD(model.parameters(), lr=0.1)
        micro, update = wrap(lambda x: model(x).sum().backward()), wrap(optimizer.step)
        for i in range(9):
            micro(pm.randn((2 + i % 2, 2)))
            kept.append(model.weight.grad)  # which later calls add to, until it is dropped
            if i % 3 == 2:
                update()
                optimizer.zero_grad(set_to_none=i != 5)
        return [*kept, model.weight.detach(), kept[0] is kept[1]]

    both(program)


@pytest.mark.host
def test_a_grad_that_is_shared_or_assigned_stays_so():
    def program(wrap):
        w, buffer = vector(1, 2, requires_grad=True), vector(0, 0)

        @wrap
        def step(x, seed):
            w.grad = buffer
            (w * x).backward(seed)
            return w.grad

        for i in range(3):
            yield step(vector(i, 1), vector(1, i)) is buffer is w.grad
            yield buffer
        doubled = wrap(lambda x: ((w * x).sum().backward(), x * 1, w.grad)[1:])
        for _ in range(3):
            y, grad = doubled(w.grad)
            yield from (y, grad, grad is buffer is w.grad)

    both(program)


VIEWS = {
    "strided": lambda z: z[:, ::2],
    "offset": lambda z: z[1:, 1:3],
    "transposed": lambda z: z[:2].T,
    "flipped": lambda z: z.flip(0)[:, :2],
    "expanded": lambda z: z[:1, :2].expand(3, 2),
}


@pytest.mark.host
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_as_arguments_behave_as_they_do_eagerly(view):
    def program(wrap):
        z, counts = pm.randn((4, 4)), types.SimpleNamespace(rows=0)

        @wrap
        def write(a, b):
            counts.rows += a.shape[0]
            a[0] += 1
            return b * 2

        @wrap
        def copy(a):
            y = a.contiguous()
            y += 1
            return a.reshape(-1)

        for other in (z.clone(), z, z.clone()):
            yield from (write(view(z), view(other)), z, counts.rows)
            yield from (copy(view(z)).copy_(5), z)

    both(program)


@pytest.mark.host
def test_results_have_the_eager_types():
    @dataclasses.dataclass(frozen=True)
    class Size:
        rows: int

    def fn(x, flag):
        n = x.shape[0]
        return n, n / 2, n > 2, x.shape, [n], Size(n), {n}, range(n), f"{n}", np.arange(n).tolist(), flag

    def lengths(x):
        return Size(x.shape[0]), x.shape, x.shape[0] / 2, collections.deque([x.shape[0]])

    fast, few = pm.capture(fn), pm.capture(lengths)
    for n, flag in ((2, 1), (3, True), (4, 1.0), (5, 1), (6, 1)):
        for found, wanted in ((fast(pm.ones(n), flag), fn(pm.ones(n), flag)), (few(pm.ones(n)), lengths(pm.ones(n)))):
            assert list(map(type, found)) == list(map(type, wanted))
            assert found == wanted
        assert type(found[0].rows) is type(found[3][0]) is int


@pytest.mark.host
def test_threads_share_a_captured_function():
    fast, recordings = counted(lambda x, n: x * n)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: fast(pm.ones(2 + n % 5), n).sum().item(), range(40))) == [
            n * (2 + n % 5) for n in range(40)
        ]
    assert len(recordings) < 8


@pytest.mark.host
def test_a_training_step_gives_its_memory_back_with_no_collection(engine):
    model, x = pm.nn.Sequential(pm.nn.Linear(2, 2), pm.nn.ReLU()), [pm.ones((n, 2)) for n in (2, 3, 4)]
    optimizer = pm.optim.Adam(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(x[0])
    gc.collect()
    before = engine.memory().used
    try:
        gc.disable()
        fast = pm.capture(step)
        for one in x:
            fast(one)
        del fast
        assert engine.memory().used == before
    finally:
        gc.enable()


def test_kept_recordings_give_way_when_memory_runs_out():
    with pm.Engine(memory_limit=16 << 20):
        fast = pm.capture(lambda x: (x[:, None] @ x[None, :]).sum())
        for n in (1536, 1540):  # Each takes over half of the memory.
            assert fast(pm.ones((n,))).item() == n * n
        fast = pm.capture(lambda x: (x[:, None] @ x[None, :]).sum())
        fast(pm.ones((1536,)))
        assert pm.ones((3 << 20,))[-1].item() == 1
        assert fast(pm.ones((1536,))).item() == 1536**2


def test_sizes_that_keep_coming_still_run_where_a_fixed_recording_has_no_room():
    with pm.Engine(memory_limit=16 << 20):
        fast, x = pm.capture(lambda x: x.sum()), pm.ones((5 << 19,))
        for n in (2, 3):
            fast(x[: n << 18])
        assert {fast(x).item() for _ in range(40)} == {5 << 19}


def test_a_module_keeps_the_latest_result_in_a_plain_attribute():
    class Remembering(pm.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", vector(0))

        def forward(self, x):
            self.last = x * 2
            return self.last + 1

    module, kept = Remembering(), []
    fast, recordings = counted(module)
    for n in range(5):
        assert fast(vector(n)).item() == 2 * n + 1
        kept.append(module.last)
    assert [x.item() for x in kept] == [0, 2, 4, 6, 8] and len(recordings) <= 2
    with pytest.raises(pm.CaptureError, match="in place"):
        pm.capture(lambda x: setattr(module, "last", module.last + x))(vector(1))
    with pytest.raises(pm.CaptureError, match="cannot be bound"):
        pm.capture(lambda x: setattr(module, "total", x * 2))(vector(1))
    assert module.last.item() == 8
