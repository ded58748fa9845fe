"""show, replay, diff, extract, export and selftest, through the command line where that adds anything."""

import dataclasses
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import faults
import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.engine.ir.contract import CONTRACTS
from pumice.engine.traces.contracts import rebuild
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.samples import Sample, draw, image


def planted(trace):
    return next(one for one in trace if one.module == "Net.layers.1.conv1")


@pytest.mark.host
def test_show_gives_a_tree_and_rates(clean, cli):
    status, text = cli("show", clean.path)
    tree = text[text.index("captured graph, run 0") :].splitlines()
    assert (status, tree[1:3]) == (0, ["  Net", "    stem"])
    assert tree[3].startswith("      #") and "conv2d(float32[2, 3, 16, 16]" in tree[3]
    assert "kernel gemm" in text and "TFLOP/s" in text and "#0" not in cli("show", clean.path, "--summary")[1]
    shown = cli("show", clean.path, "--json")[1]
    assert [one["contract"] for one in shown["dispatches"]] == [one.contract for one in clean]
    (row,) = [row for row in shown["operators"] if row["operator"] == "conv2d+relu"]
    assert row["tflops"] * 1e12 * row["seconds"] == pytest.approx(2 * 8 * 16 * 16 * (2 * 27 + 1), rel=0.05)


def test_replay_agrees_with_a_clean_trace_and_blames_a_faulty_recording(clean, faulty, cli):
    assert (
        cli("check", clean.path)[0] == cli("replay", clean.path, "--device", pm.default_engine().device.index)[0] == 0
    )
    status, report = cli("replay", faulty.path, "--json")
    (finding,) = report["findings"]
    assert (status, finding["dispatch"]) == (1, planted(faulty).index)
    assert "the recording is wrong" in finding["problem"]
    assert cli("replay", faulty.path, "--reference")[0] == 0


def test_replay_on_a_faulty_device_blames_that_device(clean):
    with faults.edge():
        (finding,) = clean.replay().findings
    assert finding.dispatch == planted(clean).index and "this device is wrong" in finding.problem


def test_replay_lowers_again_for_a_device_with_other_kernels(tmp_path):
    x, w = faults.photos(), pm.matrix(np.random.default_rng(0).normal(size=(16, 3, 3, 3)), "float32")
    trace = faults.record(tmp_path / "t", lambda: pm.conv2d(x, w).sum())
    other = helpers.engine_like("discrete" if pm.default_engine().device.kind == "cpu" else "cpu")
    plan = trace[0].group.plan
    assert other.plan(rebuild(plan), [one.spec() for one in plan.inputs]).choices[0].chosen != plan.tuning[0].chosen
    assert trace.replay(other.device).ok


@pytest.mark.needs
def test_replay_names_a_feature_that_the_device_lacks(tmp_path):
    trace = faults.record(tmp_path / "t", lambda: pm.matrix([1.0], "float16") + 1)
    with pytest.raises(ValueError, match="storageBuffer16BitAccess"):
        trace.replay(helpers.engine_like(without=("float16",)).device)


@pytest.mark.host
def test_diff_finds_the_first_value_that_a_dispatch_changed(clean, faulty, cli):
    assert cli("diff", clean.path, clean.path)[0] == 0
    status, report = cli("diff", clean.path, faulty.path, "--json")
    assert (status, report["first"]["kind"], report["first"]["b"]["dispatch"]) == (1, "value", planted(faulty).index)
    changes = [abs(one["b"] - one["a"]) for one in report["time_changes"]]
    assert changes and changes == sorted(changes, reverse=True)
    assert "Largest changes in time" in cli("diff", clean.path, faulty.path)[1]


@pytest.mark.host
def test_diff_tells_structure_from_inputs_from_rounding(tmp_path):
    values = np.random.default_rng(0).normal(size=50_000).astype(np.float32)

    def record(name, work, values=values, engine=None):
        return faults.record(tmp_path / name, work, pm.matrix(values, engine=engine))

    def work(x):
        return (x - x.mean()).sum() * 1e6  # nothing but rounding errors

    base = record("base", work)
    assert "A runs mean" in base.diff(record("other", lambda x: x.sum())).first.problem
    assert "B ends here" in base.diff(record("short", lambda x: x.mean())).first.problem
    assert base.diff(record("scaled", lambda x: (x - x.mean()).sum() * 2)).first.a.contract == "mul"
    assert "input 0" in base.diff(record("moved", work, values + 1e-6)).first.problem
    rounded = record(
        "rounded", work, engine=helpers.engine_like("discrete" if base.devices[0].kind == "cpu" else "cpu")
    )
    assert rounded.values(3)[1][0] != base.values(3)[1][0]
    assert base.diff(rounded.path).ok


@pytest.mark.host
def test_extract_writes_a_small_trace_and_a_script_that_reproduce_the_dispatch(faulty, tmp_path, cli, python):
    dispatch = planted(faulty)
    status, report = cli("extract", faulty.path, dispatch.index + 1, "-o", tmp_path / "bug", "--json")
    assert (status, report["files"]) == (0, [str(tmp_path / "bug.pmtrace"), str(tmp_path / "bug.py")])
    small = pm.Trace.load(tmp_path / "bug.pmtrace")
    assert [one.contract for one in small] == [one.contract for one in dispatch.group.members]
    assert small.check().first_wrong.problem == faulty.check().first_wrong.problem
    assert small.path.stat().st_size < faulty.path.stat().st_size / 4
    done = python(tmp_path / "bug.py")
    assert done.returncode == 0 and "First wrong" in done.stdout, done.stderr
    tests = os.path.dirname(faults.__file__)
    on_faulty = f"import runpy, sys\nsys.path.append({tests!r})\nimport faults\n"
    done = python(on_faulty + "with faults.edge():\n    runpy.run_path('bug.py')")
    assert done.returncode == 1 and "First difference: #0 conv2d" in done.stdout, done.stderr
    done = python(tmp_path / "bug.py", PUMICE_DEVICE="no such device")
    assert done.returncode == 2 and "no such device" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.host
def test_export_writes_chrome_trace_events(clean, tmp_path, cli):
    assert cli("export", clean.path, "--perfetto", tmp_path / "t.json")[0] == 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    groups = list(dict.fromkeys(one.group for one in clean))
    operators, kernels = ([one for one in events if one.get("cat") == kind] for kind in ("operator", "kernel"))
    assert [one["name"] for one in operators] == [group.name for group in groups]
    assert sum(one["dur"] for one in kernels) == pytest.approx(sum(group.seconds for group in groups) * 1e6, rel=1e-3)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(operators))


@pytest.mark.host
def test_bad_input_exits_2_and_says_why(clean, tmp_path, cli):
    bare = faults.record(tmp_path / "bare", lambda: pm.ones(2) + 1, data=False).path
    size = clean.path.stat().st_size
    for says, *arguments in (
        ("No such file", "check", tmp_path / "missing"),
        ("not a Pumice trace", "show", __file__),
        ("data=False", "check", bare),
        ("data=False", "replay", bare),
        ("data=False", "extract", bare, 0),
        ("numbered from 0", "extract", clean.path, 999),
        ("matches no device", "replay", clean.path, "--device", "abacus"),
        ("the trace itself", "view", clean.path, "-o", clean.path),
        ("--memory-limit", "check", clean.path, "--memory-limit", "64K"),
        ("has no samples", "selftest", "--only", "abacus"),
    ):
        status, errors = cli(*arguments)
        assert status == 2 and says in errors, arguments
    assert clean.path.stat().st_size == size


def test_selftest_passes_on_every_variant(cli):
    status, report = cli("selftest", "--only", "mean", "--json")
    assert (status, report["failures"]) == (0, [])
    assert len([name for name in report["variants"] if name.startswith("reduce/")]) > 1


@pytest.mark.host
def test_selftest_on_a_gpu_asks_other_threads_for_every_kernel_first(monkeypatch, engine):
    x, w = (draw(*shape, dtype="float32", grad=False) for shape in ((1, 8), (8, 8)))
    monkeypatch.setattr(CONTRACTS["neg"], "samples", lambda: [Sample(lambda x, w: (x * w).sum(0), x, w)], raising=False)
    asked, needed, link = set(), set(), pm.Engine.link

    def kernels(plans):
        return {dispatch.kernel for plan in plans for dispatch in plan.dispatches}

    monkeypatch.setattr(
        ThreadPoolExecutor, "submit", lambda _, build, dispatch: (asked.add(dispatch.kernel), build(dispatch))
    )
    monkeypatch.setattr(pm.Engine, "link", lambda self, plans: (needed.update(kernels(plans)), link(self, plans)))
    assert pm.selftest(dataclasses.replace(engine.device, kind="integrated"), only="neg").ok
    assert asked == needed and len(needed) > 1
    assert pm.default_engine() is engine


@pytest.mark.host
@pytest.mark.parametrize("fault", ["value += 1;", "not GLSL"])
def test_selftest_names_a_broken_variant_and_turning_it_off_mends_the_device(monkeypatch, cli, fault):
    x, w = (draw(*shape, dtype="float32", grad=False) for shape in ((1, 8, 6, 6), (8, 8, 3, 3)))
    monkeypatch.setattr(CONTRACTS["conv2d"], "samples", lambda: [Sample(pm.conv2d, x, w)])
    # Only in fused epilogues, and only in the direct kernel.
    marked = f"#ifdef DIRECT_KERNEL\n{fault}\n#endif\nvalues[at_lane] = value;"
    start = '#include "gemm_problem.glsl"'

    def patch(text):
        direct = start in text and "barrier()" not in text and "tiled.glsl" not in text and "begin_tile" in text
        return (text.replace(start, f"#define DIRECT_KERNEL\n{start}") if direct else text).replace(
            "values[at_lane] = value;", marked
        )

    with faults.in_shaders(patch):
        status, report = cli("selftest", "--only", "conv2d", "--json")
        assert status == 1 and not report["unavoidable"]
        assert report["disable"] == ["conv/direct"]
        monkeypatch.setenv("PUMICE_DISABLE", ",".join(report["disable"]))
        assert cli("selftest", "--only", "conv2d")[0] == 0


@pytest.mark.host
def test_selftest_has_a_convolution_read_a_concat_in_place(monkeypatch):
    x, w = image(2, 16, 16, 16, dtype="float32", grad=False), draw(16, 16, 3, 3, dtype="float32", grad=False)
    monkeypatch.setattr(CONTRACTS["conv2d"], "samples", lambda: [Sample(pm.conv2d, x, w, padding=1)])
    monkeypatch.setenv("PUMICE_DISABLE", "conv3x3/winograd/fused,conv/shared")  # they are slow to compile
    with faults.in_shaders(lambda text: text.replace("if (c >= END_0)", "if (false)")):
        report = pm.selftest(only="conv2d")
    assert {failure.contract for failure in report.failures} == {"concat+conv2d"}
    assert "conv3x3/winograd" in report.disable


@pytest.mark.host
def test_selftest_reaches_a_variant_that_no_sample_is_large_enough_to_be_offered(monkeypatch):
    def lower(self, on, x, y):
        rare = ["large/64/fill0", "large/64/fill2"] if on.tuning.is_steered("negate") else []
        chosen = on.choose("negate", (), ["small/8", *rare])
        map_elements(on, "y = -x;" if chosen == "small/8" else "y = x;", reads={"x": x}, writes={"y": y})

    samples = [Sample(lambda x: -x, draw(n, dtype="float32", grad=False)) for n in (1, 2, 3)]
    monkeypatch.setattr(CONTRACTS["neg"], "lower", lower)
    monkeypatch.setattr(CONTRACTS["neg"], "samples", lambda: samples, raising=False)
    report = pm.selftest(only="neg")
    assert (report.runs, len(report.failures), report.disable) == (5, 2, ("negate/large",))
