"""ONNX's own node tests. scripts/check-nodes runs them all."""

import numpy as np
import onnx
import onnx_backend
import pytest
from onnx_graphs import compare

import helpers
import pumice as pm
from pumice.ml.onnx.converters import CONVERTERS


def chosen():
    """All of the convolutions, pools and resizes, and a sample of the rest."""
    claimed = [case for case in onnx_backend.cases() if not onnx_backend.why_unclaimed(case)]
    windows = [case for case in claimed if onnx_backend.op_of(case) in onnx_backend.ALWAYS]
    others = [case for case in claimed if onnx_backend.op_of(case) not in onnx_backend.ALWAYS]
    for case in (*windows, *helpers.some(others, 120)):
        yield pytest.param(
            case, id=case.name, marks=[pytest.mark.needs if onnx_backend.features_of(case) else pytest.mark.host]
        )


@pytest.mark.parametrize("case", list(chosen()))
def test_case_passes(case):
    onnx_backend.run(case)


@pytest.mark.host
def test_a_dynamic_graph_gives_the_eager_result_at_other_sizes():
    cases = [one for one in onnx_backend.cases() if not onnx_backend.why_unclaimed(one)]
    cases = [one for one in cases if not onnx_backend.features_of(one) and one.data_sets[0][0]]
    cases = list(filter(onnx_backend.has_only_tensors, cases))
    # Some operators allow no other size, so a sample alone might have too few replays to count.
    steady = [one for one in cases if one.name in ("test_relu", "test_add", "test_sigmoid")]
    assert sum(map(onnx_backend.run_at_other_sizes, [*steady, *helpers.some(cases, 8)])) > 40


@pytest.mark.host
def test_the_host_folds_a_node_to_what_the_device_computes(engine):
    folded = {op for op, converter in CONVERTERS.items() if converter.fold}
    seen = set()
    for case in onnx_backend.cases():
        claimed = onnx_backend.op_of(case) in folded and not onnx_backend.why_unclaimed(case)
        if (
            claimed
            and onnx_backend.has_only_tensors(case)
            and engine.device.features.issuperset(onnx_backend.features_of(case))
        ):
            # All that the device does is to copy a constant into the result.
            assert onnx_backend.run_on_constants(case) <= {"convert"}, case.name
            seen.add(onnx_backend.op_of(case))
    assert len(seen) > 40


@pytest.mark.host
def test_cases_that_are_not_claimed_are_refused():
    for case in onnx_backend.cases():
        if onnx_backend.why_unclaimed(case) not in (
            None,
            "a later opset",
            onnx_backend.RANDOM,
            onnx_backend.BEYOND_RANGE,
            *onnx_backend.DISPUTED.values(),
        ):
            with pytest.raises(ValueError, match=r"does not support|not supported"):
                pm.load_onnx(case.model.SerializeToString())


@pytest.mark.host
def test_disputed_cases_give_onnxruntimes_values():
    for case in onnx_backend.cases():
        if case.name in onnx_backend.DISPUTED:
            names = [value.name for value in case.model.graph.input]
            compare(case.model, dict(zip(names, map(np.asarray, case.data_sets[0][0]), strict=True)))


@pytest.mark.host
def test_manual_has_the_current_table():
    written, current = onnx_backend.TABLE.search(onnx_backend.MANUAL.read_text())[0], onnx_backend.table()
    if f"onnx {onnx.__version__}," not in written:  # another release has other cases, but the operators are ours
        written, current = ([line.split(" | ")[0] for line in text.splitlines()[2:]] for text in (written, current))
    assert written == current, "run scripts/check-nodes --write"
