"""Judges any ONNX file by onnxruntime's results. scripts/check-files counts the verdicts."""

import contextlib
import enum
import itertools
import multiprocessing
import queue
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import pumice as pm
from pumice.ml.models.feeds import each

# Of the largest magnitude in an output, for the narrowest float among the inputs and outputs.
TOLERANCES = {2: 1e-2, 4: 1e-3, 8: 1e-3}
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# A made-up feed is one of each: the length of an open axis, and the range of the integers.
LENGTHS, RANGES = (3, 1, 8, 32), ((0, 4), (0, 2), (1, 3), (1, 2), (0, 1))
MAX_ELEMENTS = 1 << 24


class Verdict(enum.Enum):
    RIGHT = "right"
    REFUSED = "refused at load"
    FAILED = "failed after loading, or with an unclear error"
    WRONG = "wrong"
    NO_REFERENCE = "onnxruntime does not run it"


def _made_up(kind, random, length, integers):
    which = kind.WhichOneof("value")
    if which != "tensor_type":
        made = [_made_up(getattr(kind, which).elem_type, random, length, integers) for _ in range(2)]
        return made if which == "sequence_type" else made[0]
    shape = [
        n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else length for n in kind.tensor_type.shape.dim
    ]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    if np.prod(shape, dtype=float) > MAX_ELEMENTS:
        raise ValueError("too large to make up")
    if dtype.kind == "O":
        return np.full(shape, "text", object)
    if dtype.kind in "iub":
        low, high = (0, 2) if dtype.kind == "b" else (0, 100) if dtype.itemsize == 1 else integers
        return np.asarray(random.integers(low, high, shape), dtype)
    return np.asarray(random.standard_normal(shape), dtype)


def _feeds(path, graph, names):
    if stored := sorted((path.parent / "test_data_set_0").glob("input_*.pb"), key=lambda one: int(one.stem[6:])):
        yield {name: onnx.numpy_helper.to_array(onnx.load_tensor(one)) for name, one in zip(names, stored, strict=True)}
    for length, integers in itertools.product(LENGTHS, RANGES):
        random = np.random.default_rng(0)
        yield {one.name: _made_up(one.type, random, length, integers) for one in graph.input if one.name in names}


def _specified(graph):
    """A function that gives as much of an output as ONNX defines."""
    if any(one.op_type in RANDOM or (one.op_type == "Dropout" and one.input[2:]) for one in graph.node):
        return np.zeros_like
    if any(one.op_type == "TopK" and onnx.helper.make_attribute("sorted", 0) in one.attribute for one in graph.node):
        return lambda y: np.sort(y, None).reshape(y.shape)
    return np.asarray


def reference(path):
    """The first feed that onnxruntime runs, its results, and their `_specified` part. None if there is none."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with contextlib.suppress(Exception):
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        graph = onnx.load(path, load_external_data=False).graph
        for feed in _feeds(path, graph, [one.name for one in session.get_inputs()]):
            with contextlib.suppress(Exception):
                return feed, session.run(None, feed), _specified(graph)
    return None


def _difference(got, want, tolerance):
    if isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            return f"not a list of {len(want)}"
        return next(filter(None, map(_difference, got, want, [tolerance] * len(want))), None)
    if want is None or got is None:
        return None if got is want else "only one is None"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)}, but {want.dtype}{list(want.shape)} is due"
    room = tolerance * np.abs(want[np.isfinite(want)]).max(initial=1e-3) if want.dtype.kind == "f" else 0
    if (right := np.isclose(got, want, 0, room, equal_nan=True) if room else got == want).all():
        return None
    at = np.unravel_index(np.argmin(right), right.shape)
    return f"{np.count_nonzero(~right)} of {right.size} elements; at {list(map(int, at))}, {got[at]} for {want[at]}"


def judge(path, feed, wanted, specified):
    try:
        model = pm.load_onnx(path)
    except Exception as error:
        is_clear = isinstance(error, ValueError) and str(error).startswith("cannot load")
        return (Verdict.REFUSED, str(error).partition(": ")[2]) if is_clear else (Verdict.FAILED, repr(error))
    try:
        results = model.run(None, feed)
    except Exception as error:
        return Verdict.FAILED, repr(error)
    sizes = [x.itemsize for x in (*feed.values(), *wanted) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    got, want = ([each(specified, y) for y in side] for side in (results, wanted))
    problem = _difference(got, want, TOLERANCES[min(sizes, default=4)])
    return (Verdict.WRONG, problem) if problem else (Verdict.RIGHT, "")


def _serve(pipe):
    warnings.simplefilter("ignore")
    while True:
        path = pipe.recv()
        pipe.send(bool(found := reference(path)))
        if found:
            pipe.send(judge(path, *found))


class _Worker:
    """A process of its own, since either runtime may crash or hang on a strange file."""

    def __init__(self):
        self.process = self.pipe = None

    def judge(self, path, timeout):
        if self.process is None:
            self.pipe, theirs = (context := multiprocessing.get_context("spawn")).Pipe()
            self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send(path)
        if not self._answer(timeout):
            return Verdict.NO_REFERENCE, ""
        return self._answer(timeout) or (Verdict.FAILED, f"it crashed, or took more than {timeout:g} s")

    def _answer(self, timeout):
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll(timeout):
                return self.pipe.recv()
        self.close()
        return None

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


def judge_all(paths, jobs=1, timeout=120):
    """Gives each path in turn, with its verdict and the details of that."""
    idle = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(contextlib.closing(_Worker())))

        def judged(path):
            worker = idle.get()
            try:
                return path, *worker.judge(path, timeout)
            finally:
                idle.put(worker)

        yield from stack.enter_context(ThreadPoolExecutor(jobs)).map(judged, paths)


@contextlib.contextmanager
def own_model_tests(wanted):
    """The folders that hold onnx's model tests, if they are wanted. The package makes some only in code."""
    if not wanted:
        yield []
        return
    from onnx.backend.test.case.model import collect_testcases

    stored = Path(onnx.__file__).parent / "backend" / "test" / "data"
    with tempfile.TemporaryDirectory() as folder:
        for case in collect_testcases():
            if case.model is not None and not (stored / "simple" / case.name).exists():
                (data := Path(folder, case.name, "test_data_set_0")).mkdir(parents=True)
                onnx.save(case.model, data.parent / "model.onnx")
                for number, array in enumerate(case.data_sets[0][0]):
                    onnx.save_tensor(onnx.numpy_helper.from_array(np.asarray(array)), data / f"input_{number}.pb")
        yield [Path(folder), stored]
