"""The file: standard parts, a kept trace of each version, and what becomes of damaged or hostile ones."""

import contextlib
import copy
import json
import random
import tarfile
from pathlib import Path

import faults
import numpy as np
import pytest

import helpers
import pumice as pm
from pumice.engine.ir.contract import CONTRACTS, infer
from pumice.engine.ir.spec import Spec
from pumice.engine.traces import contracts, schema
from pumice.engine.traces.archive import ArchiveWriter, encode
from pumice.engine.traces.owners import Owners
from pumice.ml.transforms.tracer import MatrixTracer

pytestmark = pytest.mark.host
KEPT = Path(__file__).with_name("version1.pmtrace")
NASTY = "\x1b[2J\n</script>'''\"\"\"\r\nimport os; os.mkdir('owned')\u2028\ud800"
DOUBLE = """#version 450
layout(local_size_x = 1) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Y { float y[]; };
void main() { y[gl_GlobalInvocationID.x] = 2.0 * x[gl_GlobalInvocationID.x]; }
"""


def unpacked(path):
    with tarfile.open(path) as archive:
        members = [(one.name, archive.extractfile(one).read()) for one in archive][1:]
    return [json.loads(content) if name.startswith("events/") else content for name, content in members]


def packed(path, members):
    """With valid checksums, as a forger would."""
    with open(path, "wb") as file:
        archive = ArchiveWriter(file)
        for member in members:
            if isinstance(member, bytes):
                archive.add_tensor(np.frombuffer(member, np.uint8))
            else:
                archive.add_events(encode(member).encode())
    return path


def records(members, kind):
    return [event[1] for one in members if isinstance(one, dict) for event in one["events"] if event[0] == kind]


@pytest.fixture
def small(tmp_path):
    x, w = faults.photos(4), pm.ones((4, 3, 3, 3))
    work = pm.capture(lambda x: pm.interpolate(pm.relu(pm.conv2d(x, w, padding=1)), 2).astype("int32") * 3)
    return faults.record(tmp_path / "small.pmtrace", work, x).path


def test_the_kept_version_1_trace_opens(tmp_path):
    trace = pm.Trace.load(KEPT)
    assert (trace.complete, trace.data) == (True, True)
    assert [one.contract for one in trace][:4] == ["conv2d", "relu", "mean", "fill"]
    assert (trace[0].attributes["padding"], trace[0].module, trace[0].source.line) == (((1, 1), (1, 1)), "Conv2d", 9)
    assert trace[0].dispatches[-1].kernel == "gemm_direct" and trace[0].dispatches[-1].seconds > 0
    assert trace.values(0)[0][0].ravel().tolist() == [n / 8 for n in range(32)]
    assert any(one.forward is trace[0] for one in trace) and trace[-1].group.run == 0
    assert trace.check().ok and trace.replay().ok and trace.view(tmp_path / "page.html").ok


def test_the_kept_version_2_trace_opens(tmp_path):
    """Without data: a loop whose later turns are `again` events, and a graph with a fused concat."""
    trace = pm.Trace.load(KEPT.with_name("version2.pmtrace"))
    assert (trace.complete, trace.data) == (True, False)
    assert [one.contract for one in trace] == ["mul", "relu"] * 6 + ["concat", "conv2d"]
    assert [one.source.line for one in trace] == [8] * 12 + [4, 4]
    assert trace[-1].group is trace[-2].group and all(one.group.seconds > 0 for one in trace)
    assert trace.view(tmp_path / "page.html").ok


def test_the_kept_version_3_trace_opens():
    """Without data: a loop whose later turns are lines of a log."""
    trace = pm.Trace.load(KEPT.with_name("version3.pmtrace"))
    assert (trace.complete, trace.data) == (True, False)
    assert [(one.contract, one.source.line) for one in trace] == [("mul", 6), ("relu", 6)] * 20
    assert all(one.group.seconds > 0 for one in trace)


def test_the_kept_version_4_trace_opens():
    """With a verdict of the driver's self-check."""
    trace = pm.Trace.load(KEPT.with_name("version4.pmtrace"))
    assert [one.contract for one in trace] == ["relu"]
    assert [(one.feature, one.outcome) for _, one in trace.verdicts] == [("nan_preservation", "passed")]


def test_a_changed_byte_in_a_log_is_an_error_and_a_torn_last_line_is_left_out(tmp_path):
    kept = KEPT.with_name("version3.pmtrace")
    with tarfile.open(kept) as archive:
        (log,) = [one for one in archive if one.name.endswith(".log")]
    content, start, end = kept.read_bytes(), log.offset_data, log.offset_data + log.size
    filled = len(content[:end].rstrip(b" "))
    for at in *range(start, filled, 7), filled - 1, filled, end - 1:
        (tmp_path / "bad").write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(ValueError, match="checksum"):
            pm.Trace.load(tmp_path / "bad")
    last = content.rindex(b"\n", start, content.rindex(b'"again"')) + 1
    line = content[last : content.index(b"\n", last) + 1]
    for written, count in (line, 40), (line[:-1], 38), (line[:20], 38), (b" " * 20 + line[20:], 38), (b"", 38):
        (tmp_path / "killed").write_bytes((content[:last] + written).ljust(end))
        trace = pm.Trace.load(tmp_path / "killed")
        assert (trace.complete, len(trace)) == (False, count)


def test_a_file_cut_anywhere_opens_up_to_there_or_says_why_not(small, tmp_path):
    content, counts = small.read_bytes(), []
    for size in range(0, len(content) - 2048, 397):
        (tmp_path / "cut").write_bytes(content[:size])
        if size < 2048 - 512:
            with pytest.raises(ValueError, match=r"not a Pumice trace|damaged"):
                pm.Trace.load(tmp_path / "cut")
        elif size >= 2048:
            trace = pm.Trace.load(tmp_path / "cut")
            assert not trace.complete and "cut short" in str(trace.check())
            counts.append(len(trace))
    assert counts == sorted(counts) and counts[-1] == len(pm.Trace.load(small)) > counts[0]


def test_a_changed_byte_in_any_member_is_an_error(small, tmp_path):
    content = small.read_bytes()
    with tarfile.open(small) as archive:
        places = [at for one in archive for at in (one.offset + 3, one.offset + 130, one.offset_data + one.size // 2)]
    for at in places:
        (tmp_path / "bad").write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(ValueError, match=r"not a Pumice trace|damaged"):
            pm.Trace.load(tmp_path / "bad")
    (tmp_path / "bad").write_bytes(content[:2048] + bytes(1024) + content[3072:])
    with pytest.raises(ValueError, match="gap"):
        pm.Trace.load(tmp_path / "bad")


def test_a_newer_version_asks_for_an_upgrade(small):
    small.write_bytes(small.read_bytes().replace(b'"pmtrace","version":4', b'"pmtrace","version":5'))
    with pytest.raises(ValueError, match=r"version 5.*Upgrade"):
        pm.Trace.load(small)


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.XHDTYPE])
def test_members_that_the_format_lacks_are_refused(small, kind):
    member = tarfile.TarInfo("../outside")
    member.type = kind
    small.write_bytes(small.read_bytes()[:2048] + member.tobuf(tarfile.USTAR_FORMAT))
    with pytest.raises(ValueError, match="damaged"):
        pm.Trace.load(small)


@pytest.mark.parametrize("values", [[0, 0, 0], [-1, 1, 0], [0, 1000, 0], [0, 1, 0.5], [0, 1], [0, True, 0]])
def test_only_launches_that_were_made_can_come_again(small, tmp_path, values):
    members = unpacked(small)
    members.insert(-1, {"device": 0, "time": 0, "events": [["again", *values]]})
    with pytest.raises(ValueError, match="damaged"):
        pm.Trace.load(packed(tmp_path / "forged", members))


def test_any_forged_value_gives_a_result_or_a_clear_error(small, tmp_path):
    members, chance = unpacked(small), random.Random(0)
    values = [None, True, -1, 0, 1, 3, 2**31, 2**63, 10**30, 1.5, 1e308, NASTY, [], [[]], [0, 0], {}, {"float": "nan"}]
    opened = 0
    for _ in range(3000 if helpers.FULL else 250):
        forged = copy.deepcopy(members)
        places, waiting = [], [one for one in forged if isinstance(one, dict)]
        for holder in waiting:
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                places.append((holder, key))
                if isinstance(holder[key], dict | list) and key != "specialization":
                    waiting.append(holder[key])
        holder, key = chance.choice(places)
        holder[key] = chance.choice(values)
        try:
            trace = pm.Trace.load(packed(tmp_path / "forged", forged), memory_limit=50 << 20)
            opened += 1
            for report in trace.show(), trace.export(tmp_path / "out"), trace.diff(small), trace.check():
                assert all(line.isprintable() for line in str(report).split("\n"))
                json.dumps(report.json(), allow_nan=False)
            trace.view(tmp_path / "out", check=False)
        except ValueError as error:
            assert "pmtrace" in str(error) or "forged" in str(error)
    assert opened > 10


@pytest.mark.parametrize(
    ("contract", "name", "value"),
    [
        ("conv2d", "groups", "1); evil("),
        ("conv2d", "groups", True),
        ("conv2d", "stride", [1.0, 1]),
        ("conv2d", "extra", 1),
        ("convert", "dtype", "../../evil"),
        ("convert", "dtype", "i4"),
        ("mul", "scalars", [None, "3); evil("]),
        ("mul", "scalars", [None, " 3"]),
    ],
)
def test_attributes_are_held_to_their_types_before_anything_is_lowered(
    small, tmp_path, monkeypatch, contract, name, value
):
    members = unpacked(small)
    (part,) = [part for plan in records(members, "plan") for part in plan["parts"] if part["contract"] == contract]
    part["attributes"][name] = value
    trace = pm.Trace.load(packed(tmp_path / "forged", members))
    monkeypatch.setattr(pm.Engine, "plan", None)
    for command in trace.check, trace.replay:
        with pytest.raises(ValueError, match=f"{contract}(.{name})? (must|cannot)"):
            command()


def test_every_contract_has_fields_that_a_trace_can_hold_and_no_free_text():
    """A field typed `str` takes only a dtype's name or a number; a word needs a Literal."""
    texts = set()
    for name, kind in CONTRACTS.items():
        for field, annotation in schema.field_types(kind).items():
            if name != contracts.USER_KERNEL and ("str" in str(annotation) or "Any" in str(annotation)):
                texts.add(field)
    assert texts <= {"dtype", "given_dtype", "scalars", "value"}


def test_every_sample_survives_the_way_through_json():
    """Captured and never run, so that nothing is compiled."""
    seen = set()
    for case in helpers.good_samples():
        sample, dtype = case.values
        if dtype != "float32" or case.marks:
            continue
        for contract, specs in _contracts_of(sample):
            attributes = json.loads(json.dumps(schema.plain(contract.attributes), allow_nan=False))
            again = schema.build(type(contract), attributes, contract.name, contracts.is_harmless)
            assert repr(again) == repr(contract) and infer(again, specs) == infer(contract, specs)
            seen.add(contract.name)
    assert len(seen) > 60


def _contracts_of(sample):
    tracer = MatrixTracer()

    def make(one):
        spec = Spec.dense(one.shape, np.dtype(one.dtype or "float32"), one.order)
        x = pm.Matrix(tracer.input(pm.default_engine(), spec))
        x.requires_grad = one.grad and spec.dtype.kind == "f"
        return x

    with contextlib.suppress(pm.CaptureError), tracer.active():  # if it reads a value, what came before counts
        args, kwargs = sample.arguments(make)
        result = sample.function(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) else result
        if first is not None and first.requires_grad:
            first.sum().backward()
    return [(one.contract, [view.spec for view in one.inputs]) for one in tracer.nodes]


def test_unknown_contracts_and_versions_show_but_are_not_judged(small, tmp_path):
    for change, says in ({"contract": "abacus"}, "no contract named 'abacus'"), ({"version": 99}, "version 99"):
        members = unpacked(small)
        records(members, "plan")[-1]["parts"][0].update(change)
        trace = pm.Trace.load(packed(tmp_path / "forged", members))
        assert trace.show().ok and trace.view(tmp_path / "page.html").ok
        with pytest.raises(ValueError, match=says):
            trace.check()


def test_names_stay_text_in_the_terminal_and_in_the_script(small, tmp_path, python):
    members = unpacked(small)
    for source in records(members, "source"):
        source.update(file="../" + NASTY, module=NASTY, text=NASTY)
    records(members, "device")[0]["name"] = NASTY
    trace = pm.Trace.load(packed(tmp_path / "forged", members))
    assert "\x1b" not in str(trace.show()) and "\nimport" not in str(trace.show())
    trace.extract(0, tmp_path / "one")
    assert python(tmp_path / "one.py").returncode == 0
    assert {path.name for path in tmp_path.iterdir()} == {"small.pmtrace", "forged", "one.py", "one.pmtrace"}


def test_a_small_file_cannot_ask_for_much_memory(small, tmp_path, python):
    members = unpacked(small)
    for layout in records(members, "plan")[-1]["inputs"] + records(members, "plan")[-1]["outputs"]:
        layout.update(shape=[1, 1, 40_000, 40_000], strides=[0] * 4)
    trace = pm.Trace.load(packed(tmp_path / "broadcast", members))
    for command in trace.check, trace.replay, lambda: trace.view(tmp_path / "page.html"):
        with pytest.raises(ValueError, match="the limit is 4,294,967,296"):
            command()

    members = unpacked(small)
    launches = [
        event[1:] for one in members if isinstance(one, dict) for event in one["events"] if event[0] == "launch"
    ]
    members.insert(-1, {"device": 0, "time": 0, "events": [["baked", launches * 100], *[["run", 0]] * 5000]})
    with pytest.raises(ValueError, match="the limit is"):
        pm.Trace.load(packed(tmp_path / "repeated", members), memory_limit=20 << 20)

    members[-2]["events"] = [["again", 0, 2**turn, 0] for turn in range(40)]
    with pytest.raises(ValueError, match="the limit is"):
        pm.Trace.load(packed(tmp_path / "doubled", members), memory_limit=20 << 20)

    # The tensors are tiny, but a reference that pads its input would fill gigabytes.
    x = pm.ones((1, 1, 1, 1))
    members = unpacked(faults.record(tmp_path / "conv", lambda: pm.conv2d(x, x, padding=1)).path)
    records(members, "plan")[-1]["parts"][0]["attributes"].update(stride=[9000] * 2, padding=[[9000] * 2] * 2)
    packed(tmp_path / "padded", members)
    done = python(
        "import pumice as pm\ntry:\n    pm.Trace.load('padded', memory_limit=1 << 24).check()\n"
        "except ValueError as error:\n    assert 'limit' in str(error), error\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(done.stdout) < 500_000, done.stderr


def test_a_users_glsl_runs_only_when_allowed(tmp_path, cli):
    x = pm.matrix([1.0, 2.0])
    trace = faults.record(tmp_path / "t", lambda: pm.Kernel(DOUBLE)(x) + 1)
    report = trace.check()
    assert (report.ok, report.checked, report.unchecked) == (True, 1, (0,))
    for command in ["replay", trace.path], ["extract", trace.path, 0, "-o", tmp_path]:
        status, errors = cli(*command)
        assert status == 2 and "--allow-kernels" in errors
        assert not list(tmp_path.glob("dispatch*"))
        assert cli(*command, "--allow-kernels")[0] == 0
    members = unpacked(trace.path)
    records(members, "plan")[0]["parts"][0]["attributes"]["source"] = DOUBLE.replace("2.0", "3.0")
    assert not pm.Trace.load(packed(tmp_path / "changed", members)).replay(allow_kernels=True).ok


def test_owners_agree_with_a_plain_list():
    owners, plain, chance = Owners(), [None] * 14, random.Random(0)
    for turn in range(500):
        size = chance.randrange(7)
        source, target = chance.randrange(8), chance.randrange(8)
        if turn % 3:
            owners.write(target, target + size, turn)
            plain[target : target + size] = [turn] * size
        else:
            owners.copy(source, target, size)
            plain[target : target + size] = plain[source : source + size]
        assert set(owners.read(source, source + size)) == set(plain[source : source + size]) - {None}
