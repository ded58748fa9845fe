"""ONNX's own node tests: which of them we claim, how one is run, and the manual's table of the results."""

import copy
import functools
import importlib
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case import node as node_cases

import helpers
import pumice as pm
from pumice.engine.ir.dtypes import dtype_of
from pumice.ml.models import feeds
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.support import LAST_OPSET, claimed

WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
ALWAYS = (*WINDOWED, "Resize", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
RANDOM = "NumPy's own random numbers"  # these run, but no other generator gives the expected values
# ONNX's text and onnxruntime keep the low bits. The cases expect what ml_dtypes gives, which depends on its release.
BEYOND_RANGE = "floats beyond the integer's range"
# onnxruntime does not give the expected values of these either. test_backend.py judges them by its values.
DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "counts taps beyond the padding",
    **dict.fromkeys(("test_dft_inverse", "test_dft_inverse_opset19"), "expects rounding errors where zeros are due"),
}
if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
    DISPUTED |= {
        f"test_resize_downsample_scales_{mode}_align_corners": "does not align the last corner"
        for mode in ("linear", "cubic")
    }
MANUAL = Path(__file__).parents[1] / "docs" / "onnx-operators.md"
TABLE = re.compile(r"(?<=<!-- scripts/check-nodes -->\n).*?(?=<!-- end -->)", re.DOTALL)


def op_of(case):
    return case.model.graph.node[0].op_type


@functools.cache
def cases():
    """Importing a module of cases computes them, and the modules that we need are a small part of the time."""
    names_one = re.compile(rf"[\"']({'|'.join(claimed())})[\"']|= Scan \(")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for path in sorted(Path(node_cases.__file__).parent.glob("[a-z]*.py")):
            if names_one.search(path.read_text(encoding="utf-8")):
                importlib.import_module(f"{node_cases.__name__}.{path.stem}")
    ours = set(claimed())
    # An expanded case is another operator's function body.
    plain = [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]
    return [case for case in plain if len(case.model.graph.node) == 1 and op_of(case) in ours]


def _element_types(case):
    def inside(kind):
        which = kind.WhichOneof("value")
        return kind.tensor_type.elem_type if which == "tensor_type" else inside(getattr(kind, which).elem_type)

    return {inside(value.type) for value in (*case.model.graph.input, *case.model.graph.output)}


def has_only_tensors(case):
    return all(value.type.HasField("tensor_type") for value in (*case.model.graph.input, *case.model.graph.output))


def features_of(case):
    return {ELEMENT_TYPES[one].name for one in _element_types(case)} & {"float16", "float64"}


def why_unclaimed(case):
    inputs = case.data_sets[0][0]
    if not _element_types(case) <= ELEMENT_TYPES.keys():
        return "strings"
    if case.name in DISPUTED:
        return DISPUTED[case.name]
    if re.fullmatch(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]", case.name):
        return BEYOND_RANGE
    if op_of(case) == "Bernoulli" or (op_of(case) == "Dropout" and len(inputs) == 3 and inputs[1] and inputs[2]):
        return RANDOM
    return "a later opset" if case.model.opset_import[0].version > LAST_OPSET else None


def _array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _arrays(values):
    return [feeds.each(_array, x) for x in values]


def _compare(case, results, outputs):
    for got, want in zip(results, _arrays(outputs), strict=True):
        if not isinstance(want, np.ndarray):
            assert type(got) is type(want)
            _compare(case, got or (), want or ())
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if dtype_of(want).kind != "f":
            np.testing.assert_array_equal(got, want)
        else:  # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=rtol, atol=case.atol)


def run(case):
    """Captured and eager, with the case's own tolerances."""
    model = pm.load_onnx(case.model.SerializeToString())
    for inputs, outputs in case.data_sets:
        feed = dict(zip((value.name for value in model.get_inputs()), _arrays(inputs), strict=True))
        made = model._program().run_eagerly([feeds.each(pm.matrix, x) for x in feed.values()])
        eager = list(map(feeds.as_output, model.get_outputs(), made))
        for results in (eager, model.run(None, feed), model.run(None, feed)):
            _compare(case, results, outputs)


def run_on_constants(case):
    """With the inputs in the file, so that the host folds the node where it can. Gives the contracts that ran."""
    ((inputs, outputs), *_), model = case.data_sets, copy.deepcopy(case.model)
    for value, array in zip(case.model.graph.input, _arrays(inputs), strict=True):
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [value.name], value=onnx.numpy_helper.from_array(array))
        )
    del model.graph.input[:]
    loaded = pm.load_onnx(model.SerializeToString())
    with helpers.checked() as checker:
        _compare(case, loaded.run(None, {}), outputs)
    return {one.contract.name for launch in checker.launches for one in launch.semantics}


def run_at_other_sizes(case):
    """With each length of its first input in turn made longer, against the eager path. Counts the replays."""
    model, inputs, served = copy.deepcopy(case.model), _arrays(case.data_sets[0][0]), 0
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    for length in set(inputs[0].shape) if inputs else ():
        loaded = pm.load_onnx(model.SerializeToString())
        for more in (1, 7, 2, 3, 4, 5, 6, 13):
            shapes = [[n + more * (n == length) for n in x.shape] for x in inputs]
            arrays = [
                np.resize(x, s) if x is inputs[0] or x.ndim > 1 else x for x, s in zip(inputs, shapes, strict=True)
            ]
            try:
                want = [y.numpy() for y in loaded._program().run_eagerly(list(map(pm.matrix, arrays)))]
            except ValueError:  # the operator ties that length to an attribute or to another input
                break
            before = list(loaded.graphs())
            got = loaded.run(None, {value.name: x for value, x in zip(loaded.get_inputs(), arrays, strict=True)})
            served += bool(before) and before == list(loaded.graphs())
            for ours, theirs in zip(got, want, strict=True):
                helpers.assert_close(ours.astype(theirs.dtype), theirs, 2e-3 if theirs.dtype == np.float16 else 1e-5)
    return served


def table(failed=()):
    """The manual's table, given the names of the cases that failed."""
    by_op = defaultdict(list)
    for case in cases():
        by_op[op_of(case)].append(case)
    rows, totals = [], Counter()
    for op in claimed():
        reasons = Counter(map(why_unclaimed, by_op[op]))
        count = reasons.pop(None, 0)
        passed = count - sum(case.name in failed for case in by_op[op])
        totals.update(passed=passed, claimed=count, all=len(by_op[op]))
        others = ", ".join(f"{n}: {reason}" for reason, n in sorted(reasons.items()))
        rows.append(f"| {op} | {f'{passed} / {count}' if by_op[op] else 'ONNX has none'} | {others} |")
    summary = (
        f"With onnx {onnx.__version__}, {totals['passed']} of {totals['claimed']} cases pass, "
        f"for {len(rows)} operators. Another {totals['all'] - totals['claimed']} of their cases are left out."
    )
    return "\n".join([summary, "", "| Operator | Passed | Left out, and why |", "|---|---|---|", *rows, ""])
