"""A captured function follows the Python state that it reads and writes, or says why it cannot."""

import collections
import contextvars
import copy
import dataclasses
import datetime
import enum
import functools
import gc
import io
import itertools
import json
import logging
import operator
import os
import pathlib
import queue
import random
import sys
import threading
import time
import types
import uuid
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import counted

import pumice as pm
from pumice import nn

pytestmark = pytest.mark.host
SCALE = 2
CALLS = 0


def one():
    return pm.ones(1)


def global_scale():
    return SCALE


class Box:
    def __init__(self, **values):
        vars(self).update(values)


def state_cases():
    """Each is a function that reads a number, and one that sets it."""

    def attribute(owner, name="k"):
        return functools.partial(setattr, owner, name)

    def item(owner, key):
        return functools.partial(operator.setitem, owner, key)

    class Base:
        k = 0

        def get(self):
            return self.k

    class Derived(Base):
        __hash__ = None

        @property
        def inner(self):
            return self.box

        def get(self):
            return super().get()

    class Lazy:
        def __getattr__(self, name):
            return table[name]

        def __getitem__(self, key):
            return box

    @dataclasses.dataclass(slots=True)
    class Slotted:
        k: int = 0

    class Mode(enum.Enum):
        TWO, THREE = 2, 3

    def default(k=0, *, more=0):
        return k + more

    def enclosing():
        k = 0

        def put(value):
            nonlocal k
            k = value

        return lambda: sum(k for _ in range(1)), put

    def imported():
        from pumice_test_settings import k

        return k

    def handled():
        try:
            raise KeyError
        except KeyError:
            with pm.no_grad():
                return box.k

    def matched():
        match box:
            case Box(k=k):
                return k

    def generated():
        yield box.k

    box, derived, slotted, local, lazy = Box(k=0), Derived(), Slotted(), threading.local(), Lazy()
    table, numbers, members, array = {"k": 0}, [0, 0], set(), np.zeros((3, 2))
    derived.box, nested, space = box, {"a": [Box(k=0)]}, types.SimpleNamespace(k=0)
    settings = sys.modules["pumice_test_settings"] = types.ModuleType("pumice_test_settings")
    variable, weak, cached = contextvars.ContextVar("k"), weakref.ref(box), functools.cache(lambda: table["k"])
    partial, functions = functools.partial(default, more=0), {2: lambda *_: 2, 3: lambda *_: 3}
    chain, large = collections.ChainMap({}, table), np.zeros(20_000)
    return {
        "a callee's global": (global_scale, item(globals(), "SCALE")),
        "globals()": (lambda: globals()["SCALE"], item(globals(), "SCALE")),
        "closure": enclosing(),
        "attribute": (lambda: box.k, attribute(box)),
        "namespace": (lambda: space.k, attribute(space)),
        "class attribute": (lambda: derived.get(), attribute(Base)),
        "shadowed class attribute": (derived.get, attribute(derived)),
        "module attribute": (lambda: settings.k, attribute(settings)),
        "import": (imported, attribute(settings)),
        "slot": (lambda: slotted.k, attribute(slotted)),
        "property": (lambda: derived.inner.k, attribute(box)),
        "thread local": (lambda: local.k, attribute(local)),
        "__getattr__": (lambda: lazy.k, item(table, "k")),
        "__getitem__": (lambda: lazy[0].k, attribute(box)),
        "getattr": (lambda: getattr(box, "k", 7), attribute(box)),
        "computed name": (lambda: getattr(box, "K".lower()), attribute(box)),
        "attrgetter": (lambda: operator.attrgetter("k")(box), attribute(box)),
        "vars": (lambda: default(**vars(box)), attribute(box)),
        "default": (default, lambda k: setattr(default, "__defaults__", (k,))),
        "decorated": (pm.no_grad()(default), lambda k: setattr(default, "__defaults__", (k,))),
        "captured": (pm.capture(lambda: box.k), attribute(box)),
        "keyword default": (lambda: default(), item(default.__kwdefaults__, "more")),
        "partial": (lambda: partial(), item(partial.keywords, "more")),
        "dict": (lambda: table["k"], item(table, "k")),
        "dict.get": (lambda: table.get("k", 7), item(table, "k")),
        "dict values": (lambda: max(table.values()), item(table, "k")),
        "list": (lambda: numbers[-1], item(numbers, 1)),
        "list in C": (lambda: sum(numbers), item(numbers, 1)),
        "list length": (lambda: len(numbers), lambda k: operator.setitem(numbers, slice(None), [0] * k)),
        "comprehension": (lambda: max(0, sum([part.k for part in nested["a"]])), attribute(nested["a"][0])),
        "through C": (lambda: next(iter(nested.values()))[0].k, attribute(nested["a"][0])),
        "set": (lambda: 2 if 2 in members else 3, lambda k: (members.clear(), members.add(k))),
        "array": (lambda: float(np.sum(array)), item(array, (1, 1))),
        "array row": (lambda: float(array[1].max()), item(array, (1, 1))),
        "large array": (lambda: float(large.sum()), item(large, 19_000)),
        "enum": (lambda: box.k.value, lambda k: setattr(box, "k", Mode(k))),
        "function": (lambda: box.k(), lambda k: setattr(box, "k", functions[k])),
        "method": (lambda: derived.get(), lambda k: setattr(Derived, "get", functions[k])),
        "environ": (lambda: int(os.environ["PUMICE_K"]), lambda k: os.environ.update(PUMICE_K=str(k))),
        "getenv": (lambda: int(os.getenv("PUMICE_K", "7")), lambda k: os.environ.update(PUMICE_K=str(k))),
        "context variable": (lambda: variable.get(), variable.set),
        "weak reference": (lambda: weak().k, attribute(box)),
        "cache": (lambda: cached(), lambda k: (table.update(k=k), cached.cache_clear())),
        "ChainMap": (lambda: chain["k"], item(table, "k")),
        "json": (lambda: json.loads(json.dumps(table))["k"], item(table, "k")),
        "deepcopy": (lambda: copy.deepcopy(box).k, attribute(box)),
        "replace": (lambda: dataclasses.replace(slotted).k, attribute(slotted)),
        "handler": (handled, attribute(box)),
        "match": (matched, attribute(box)),
        "generator": (lambda: next(generated()), attribute(box)),
    }


@pytest.fixture(autouse=True)
def clean_up():
    yield
    os.environ.pop("PUMICE_K", None)
    sys.modules.pop("pumice_test_settings", None)


@pytest.mark.parametrize("name", state_cases())
def test_a_change_is_seen_and_settings_reuse_their_recordings(name):
    read, put = state_cases()[name]
    fast, recordings = counted(lambda x: x * read())
    for k in (2, 2, 3, 2, 3):
        put(k)
        assert fast(one()).item() == k
    assert len(recordings) == 2


def test_state_in_modules_and_arguments_is_followed():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gains, self.bias, self.calls = [1, 1], 0, 0

        def forward(self, x):
            self.calls += 1
            return x * sum(self.gains) + self.bias

    model, options = nn.Sequential(layer := Scaled()), Box(k=1)
    fast = pm.capture(lambda x, options: model(x) * options.k)
    assert fast(one(), options).item() == 2
    layer.gains[0] = 2
    assert fast(one(), options).item() == 3
    layer.bias = 1
    assert fast(one(), options).item() == 4
    options.k = 2
    for layer.unread in range(3):
        assert fast(one(), options).item() == 8
    assert layer.calls == 4
    Scaled.forward = lambda self, x: x
    assert fast(one(), options).item() == 2


def test_what_is_not_read_or_only_counted_records_nothing(capsys):
    trainer, table, log, calls = Box(k=2, step=0, history=[], calls=0), {"k": 1, "calls": 0}, logging.getLogger("a"), 0
    data, seen = np.ones((4, 2), "float32"), collections.Counter()

    @pm.capture
    def fast(x):
        global CALLS
        nonlocal calls
        calls = calls + 1
        scratch = {"k": [trainer.k]}
        CALLS += 1
        trainer.calls += 1
        table["calls"] += 1
        seen["f"] = seen.get("f", 0) + 1
        trainer.history.append("recorded")
        print("shape", x.shape)
        log.warning("k is %s", trainer.k)
        warnings.warn("slow", stacklevel=1)
        scratch["k"].append(np.random.default_rng(0).integers(1, 2).item() * random.Random(0).choice([1]))
        return x * sum(scratch["k"]) * table["k"] * int(os.environ.get("PUMICE_K", 1)) * float(data[0, 0])

    before = CALLS
    with pytest.warns(UserWarning, match="slow"):
        for trainer.step in range(4):
            trainer.history.append(fast(one()))
            table["step"], data[1:] = trainer.step, trainer.step
            log.warning("step")
            assert trainer.history[-1].item() == 3
    assert (calls, CALLS - before, trainer.calls, table["calls"], seen["f"], len(trainer.history)) == (1, 1, 1, 1, 1, 5)
    assert capsys.readouterr().out == "shape (1,)\n"


def changing_programs():
    def position(s, x):
        s.cache[s.pos] = x[0]
        s.pos += 1
        return s.cache.sum()

    def count(s, x):
        s.pos += 1
        return x * s.pos

    def toggle(s, x):
        s.pos = 1 - s.pos
        return x + s.pos

    def stack(s, x):
        s.items.append(len(s.items))
        return x * s.items.pop(0)

    def table(s, x):
        s.table.setdefault(s.pos % 2, 5)
        s.table["n"] = s.pos = s.pos + len(s.table)
        return x * s.pos

    def array(s, x):
        s.array += 1
        return x * float(s.array[0])

    def sizes(s, x):
        s.pos, s.items = x.shape[0], [x.shape]
        return x

    return position, count, toggle, stack, table, array, sizes


@pytest.mark.parametrize("program", changing_programs())
def test_state_that_is_read_and_changed_goes_as_it_does_eagerly(program):
    runs = []
    for fn in (program, pm.capture(program)):
        s, seen = Box(pos=0, cache=pm.zeros(4), items=[7], table={}, array=np.zeros(2)), []
        for i in range(6):
            if i == 3:
                s.pos, s.items[:], s.array[:] = 0, [7], 0
                s.table.clear()
            y = fn(s, pm.full(2 + i % 3, i + 1.0))
            seen.append((y.tolist(), s.pos, type(s.pos), list(s.items), dict(s.table), s.array.tolist()))
        runs.append(seen)
    assert runs[0] == runs[1]


def test_a_stored_matrix_is_a_new_one_after_each_call():
    holder, cache, outputs, kept = Box(), {}, [], []

    def store(x):
        holder.last = cache["k"] = y = x * 2
        outputs.append(x + 1)
        return y

    fast, recordings = counted(store)
    for i, n in enumerate((2, 2, 3, 2, 4, 3)):
        assert fast(pm.full(n, float(i))) is holder.last is cache["k"]
        kept.append(holder.last)
    assert [y.tolist()[0] for y in kept] == [0, 2, 4, 6, 8, 10]
    assert [y.tolist()[0] for y in outputs] == [1, 2, 3, 4, 5, 6]
    assert len(recordings) == 2


def test_changes_to_arguments_reach_the_caller():
    @dataclasses.dataclass
    class Past:
        keys: list
        length: int = 0

    def extend(x, past, table):
        past.keys[0] = pm.concat([past.keys[0], x])
        past.length += 1
        table["rows"].append(x * 2)
        del table["gone"]
        return past

    fast, recordings = counted(extend)
    past = Past(keys := [pm.zeros(2)])
    for i in range(1, 9):
        table = {"rows": (rows := []), "gone": None}
        assert fast(pm.full(1, float(i)), past, table) is past and past.keys is keys
        assert (keys[0].tolist(), past.length, list(table), rows[0].item()) == (
            [0, 0, *range(1, i + 1)],
            i,
            ["rows"],
            2 * i,
        )
    assert len(recordings) <= 3


@pytest.mark.parametrize("kind", ["attribute", "dict", "cache", "cached_property"])
def test_a_constant_that_is_made_lazily_is_made_once(kind):
    weight, table = one(), {}

    class Holder:
        made = None
        lazy = functools.cached_property(lambda self: weight * 2)

        def attribute(self):
            if self.made is None:
                self.made = weight * 2
            return self.made

    holder = Holder()
    get = {
        "attribute": holder.attribute,
        "dict": lambda: table["k"] if "k" in table else table.setdefault("k", weight * 2),
        "cache": functools.cache(lambda: weight * 2),
        "cached_property": lambda: holder.lazy,
    }[kind]
    fast, recordings = counted(lambda x: x + get())
    for _ in range(4):
        assert fast(one()).item() == 3 and get().item() == 2
        weight += 1
    assert len(recordings) == 2


def refused_calls():
    generator, numbers, waiting = np.random.default_rng(0), itertools.count(), queue.Queue()
    lines, produced = io.StringIO("1\n2\n"), (i for i in range(9))
    waiting.put(1)

    def swallowed():
        try:
            return time.time()
        except Exception:
            return 0

    calls = {
        "random": [
            lambda: random.random(),
            lambda: random.choice([1, 2]),
            lambda: random.Random().random(),
            lambda: np.random.rand(),
            lambda: generator.normal(),
            lambda: np.random.default_rng().normal(),
            lambda: os.urandom(1),
            lambda: uuid.uuid4(),
        ],
        "clock": [lambda: time.perf_counter(), lambda: datetime.datetime.now(), swallowed],
        "iterator": [lambda: next(numbers), lambda: list(produced), lambda: waiting.get()],
        "file": [lambda: pathlib.Path(__file__).read_text(), lambda: lines.readline()],
    }
    return [(word, call) for word, group in calls.items() for call in group]


@pytest.mark.parametrize(("word", "call"), refused_calls())
def test_what_cannot_be_followed_is_refused(word, call):
    with pytest.raises(pm.CaptureError, match=rf"capture: at .*\.py:\d+ the function .*{word}.*outside"):
        pm.capture(lambda x: (call(), x)[1])(one())


def test_pytorchs_random_numbers_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(pm.CaptureError, match="random numbers"):
        pm.capture(lambda x: x * torch.empty(1).normal_().item())(one())


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_call_that_fails_changes_nothing(error):
    s, tracer, constant = Box(pos=0, fails=True), sys.gettrace(), functools.cache(lambda: one() * 2)

    @pm.capture
    def fast(x):
        s.pos += 2
        y = x * s.pos * constant()
        if s.fails:
            raise error
        return y

    with pytest.raises(error):
        fast(one())
    s.fails = False
    assert (s.pos, fast(one()).item(), s.pos, sys.gettrace()) == (0, 4, 2, tracer)


def test_a_debugger_sees_every_line_and_may_start_inside():
    box, lines, outer = Box(k=2, stops=False), [], sys.gettrace()

    def debugger(frame, event, argument):
        if frame.f_code is fn.__code__:
            lines.append((event, frame.f_lineno - fn.__code__.co_firstlineno))
            return debugger

    def fn(x):
        if box.stops:
            sys.settrace(None)
        return x * box.k

    fast = pm.capture(fn)
    try:
        sys.settrace(debugger)
        assert fast(one()).item() == 2 and sys.gettrace() is debugger
        sys.settrace(None)
        assert lines == [("call", 0), ("line", 1), ("line", 3), ("return", 3)]
        for box.stops, box.k in ((False, 3), (True, 4), (True, 5)):
            assert fast(one()).item() == box.k
    finally:
        sys.settrace(outer)


@pytest.mark.parametrize("way", ["submit", "map", "join"])
def test_a_result_from_another_thread_is_refused(way):
    def joined():
        found = []
        thread = threading.Thread(target=lambda: found.append(2))
        thread.start()
        thread.join()
        return found[0]

    with ThreadPoolExecutor(1) as pool:
        ways = {"submit": lambda: pool.submit(abs, 2).result(), "map": lambda: sum(pool.map(abs, [2])), "join": joined}
        with pytest.raises(pm.CaptureError, match="another thread"):
            pm.capture(lambda x: x * ways[way]())(pm.ones(2))


def test_threads_record_at_once_and_see_their_own_state():
    local, meeting, results = threading.local(), threading.Barrier(2, timeout=20), {}

    def work(k):
        def fn(x):
            if local.first:
                meeting.wait()
            return x * local.k

        fast = pm.capture(fn)
        for local.first, local.k in ((True, k), (False, k), (False, k + 1)):
            results.setdefault(k, []).append(fast(one()).item())

    threads = [threading.Thread(target=work, args=(k,)) for k in (2, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {2: [2, 2, 3], 5: [5, 5, 6]}


def test_a_recording_keeps_nothing_alive_that_it_has_read(engine):
    class Model:
        @pm.capture
        def run(self, x):
            def nested(n):
                return nested(n - 1) if n else x

            self.last = nested(1) * self.parts[0] * float(self.array.sum())

    gc.collect()
    before, model = engine.memory().used, Model()
    model.parts, model.array = [one()], np.ones(20_000)
    try:
        gc.disable()
        model.run(one())
        references = list(map(weakref.ref, (model, model.parts[0], model.array, model.last)))
        del model
        assert [held() for held in references] == [None] * 4
        del Model.run
        assert engine.memory().used == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "test",
    [
        lambda x, n: type(n) is int,
        lambda x, n: type(x.shape[0] + 1) is int,
        lambda x, n: set(map(type, x.shape)) == {int},
        lambda x, n, small=(2, 3, 4, 5): any(n is k for k in small),
        lambda x, n, known=frozenset((i,) for i in range(9)): (x + 1).shape in known,
    ],
)
def test_a_size_that_varies_behaves_as_an_int(test):
    fast = pm.capture(lambda x, n: x * test(x, n))
    assert [fast(pm.ones(n), n).sum().item() for n in (2, 3, 4, 5)] == [2, 3, 4, 5]


def test_modes_that_the_function_sets_are_set_by_each_call():
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.5))

    def frozen(x):
        x.requires_grad = True
        model.eval().requires_grad_(False)
        model(x).sum().backward()
        model.requires_grad_(True)

    fast, recordings = counted(frozen)
    for _ in range(3):
        model.train()
        fast(x := one())
        assert x.requires_grad and x.grad.item() == model[0].weight.item()
        assert not model.training and model[0].weight.requires_grad and model[0].weight.grad is None
    assert len(recordings) == 1


def test_numpy_and_handled_errors_inside_do_not_record_again(tmp_path):
    array, flag, layer = np.arange(4.0), tmp_path / "flag", nn.ReLU()
    fast, recordings = counted(lambda x: layer(x) * float(np.unique(np.pad(array, 1))[-1]) + flag.exists())
    assert [fast(one()).item() for _ in range(3)] == [3] * 3 and len(recordings) == 1
    flag.touch()
    assert fast(one()).item() == 4


def test_state_that_is_read_after_a_layer_has_raised_is_followed():
    box, layer = Box(), nn.Linear(3, 1)

    @pm.capture
    def fast(x):
        try:
            return layer(x)
        except ValueError:
            return x * box.k

    assert [fast(one()).item() for box.k in (2, 3, 2)] == [2, 3, 2]


COLLECTED = {"count": 0}


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_function():
    def note(_):
        COLLECTED["count"] += 1
        time.monotonic()

    def fn(x):
        gc.collect()  # as Python may at any moment
        return x + 1

    (fast, recordings), x, cycle = counted(fn), pm.ones(2), lambda: None
    cycle.itself, before = cycle, COLLECTED["count"]
    reference = weakref.ref(cycle, note)
    gc.collect()  # so that it is in the oldest generation, and lives until the next full collection
    del cycle
    assert [fast(x).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert reference() is None and (len(recordings), COLLECTED["count"] - before) == (1, 1)
