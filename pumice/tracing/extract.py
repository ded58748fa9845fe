"""`pumice extract`: one dispatch as a small trace, with a script that runs it."""

from __future__ import annotations

import os

from pumice.engine.traces.archive import TraceError
from pumice.engine.traces.contracts import rebuild
from pumice.engine.traces.excerpt import write_excerpt
from pumice.engine.traces.reader import Contents
from pumice.ml.io.files import atomic_write
from pumice.tracing import judging
from pumice.tracing.reports import DispatchSummary, Written, target

_SCRIPT = '''\
"""Runs one recorded dispatch, and compares it with its float64 reference.

Usage: python THIS_FILE [DEVICE]. It needs Pumice and the trace beside it. It exits 1 if the device gets it wrong,
and 2 if the dispatch cannot be run.
"""

{description}

import sys
from pathlib import Path

import pumice as pm

try:
    trace = pm.Trace.load(Path(__file__).with_name({name}))
    inputs, recorded = trace.values(0)  # NumPy arrays, to look into

    print("As recorded", trace.check(), "", sep="\\n")
    device = sys.argv[1] if len(sys.argv) > 1 else None
    report = trace.replay(device, reference=True, same_variants=True, allow_kernels={allow_kernels})
except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
    print(error, file=sys.stderr)
    sys.exit(2)
print("On this device", report, sep="\\n")
sys.exit(0 if report.ok else 1)
'''


def extract(contents: Contents, dispatch: int, path: str | os.PathLike[str] | None, allow_kernels: bool) -> Written:
    judging.require_data(contents, "extract")
    group = judging.group_at(contents, dispatch)
    if group.inputs is None:
        raise TraceError(f"{contents.path} ends before the values of dispatch {dispatch}")
    with judging.blamed(contents, group), judging.ceiling(contents):
        rebuild(group.plan, allow_kernels)
    given = os.fspath(f"dispatch-{dispatch}" if path is None else path)
    if os.path.isdir(given):
        given = os.path.join(given, f"dispatch-{dispatch}")
    stem = given.removesuffix(".pmtrace").removesuffix(".py")
    small, script = target(contents, f"{stem}.pmtrace"), target(contents, f"{stem}.py")
    lines = [f"Recorded on {group.device.name}, driver {group.device.driver}:"]
    lines += [line for member in group.members for line in DispatchSummary.of(member).lines()]
    # As ASCII with every line break escaped, the trace's text cannot leave its comment.
    description = "\n".join(f"# {line.encode('unicode_escape').decode()}" for line in lines)
    text = _SCRIPT.format(description=description, name=ascii(small.name), allow_kernels=bool(allow_kernels))
    with atomic_write(small) as trace_file, atomic_write(script) as script_file:
        write_excerpt(contents, group, trace_file)
        script_file.write(text.encode())
    return Written((str(small), str(script)))
