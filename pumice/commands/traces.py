"""The commands that work on traces, and `pumice selftest`. Those that judge exit 1 on a finding."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from pumice.commands import Commands
from pumice.engine.traces.archive import MEMORY_LIMIT
from pumice.tracing import Trace, selftest

if TYPE_CHECKING:
    from pumice.tracing.reports import Report

FINDING = 1
_DEVICE = "an index or part of a name; `pumice devices` lists them"
_KERNELS = "run GLSL that the trace holds; only for a file that you trust"


def register(commands: Commands) -> None:
    def command(
        name: str, summary: str, run: Callable[[argparse.Namespace], int], *traces: str
    ) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.set_defaults(run=run)
        for one in traces:
            parser.add_argument(one, help="a .pmtrace file")
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        if traces:
            parser.add_argument(
                "--memory-limit",
                type=_size,
                default=MEMORY_LIMIT,
                metavar="BYTES",
                help=f"refuse a trace that needs more, such as 512M (default: {MEMORY_LIMIT >> 30}G)",
            )
        return parser

    parser = command("show", "list a trace's operators and kernels, and its time by operator", _show, "trace")
    parser.add_argument("--summary", action="store_true", help="leave out the tree")
    command("check", "name the first dispatch whose recorded result is wrong", _check, "trace")
    parser = command("replay", "run a trace on a device here, and compare with the recording", _replay, "trace")
    parser.add_argument("--device", help=_DEVICE)
    parser.add_argument("--reference", action="store_true", help="compare with the float64 references instead")
    parser.add_argument("--same-variants", action="store_true", help="use the recorded kernel variants where possible")
    parser.add_argument("--allow-kernels", action="store_true", help=_KERNELS)
    command("diff", "find where two traces differ, in structure, value and time", _diff, "a", "b")
    parser = command("extract", "write a small trace and a script that reproduce one dispatch", _extract, "trace")
    parser.add_argument("dispatch", type=int, help="its number, as show and check give it")
    parser.add_argument("-o", "--output", help="the small trace, or a folder (default: dispatch-N.pmtrace)")
    parser.add_argument("--allow-kernels", action="store_true", help=_KERNELS)
    parser = command("view", "write a trace as one page for a browser", _view, "trace")
    parser.add_argument("-o", "--output", help="the page (default: the trace's name, with .html)")
    parser.add_argument("--no-check", action="store_true", help="do not run check to mark wrong dispatches")
    parser = command("export", "write a trace's times for another tool", _export, "trace")
    parser.add_argument("--perfetto", required=True, metavar="FILE", help="as Chrome trace JSON")
    parser = command("selftest", "test every kernel variant of a device against the references", _selftest)
    parser.add_argument("--device", help=_DEVICE)
    parser.add_argument("--only", nargs="+", default=(), metavar="CONTRACT", help="keep to these contracts")


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9]\d*)([KMGT]?)", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1000000, 512M or 8G")
    return int(match[1]) << 10 * ("", "K", "M", "G", "T").index(match[2])


def _load(options: argparse.Namespace, name: str = "trace") -> Trace:
    return Trace.load(getattr(options, name), memory_limit=options.memory_limit)


def _print(report: Report, options: argparse.Namespace) -> int:
    print(json.dumps(report.json(), indent=2) if options.json else report)
    return 0 if report.ok else FINDING


def _show(options: argparse.Namespace) -> int:
    from pumice.tracing.reports import printable

    report = _load(options).show()
    if options.json:
        json.dump(report.json(tree=not options.summary), sys.stdout)
        print()
    else:
        for line in report.lines(tree=not options.summary):
            print(printable(line))
    return 0


def _check(options: argparse.Namespace) -> int:
    return _print(_load(options).check(), options)


def _replay(options: argparse.Namespace) -> int:
    flags = {name: getattr(options, name) for name in ("allow_kernels", "reference", "same_variants")}
    return _print(_load(options).replay(options.device, **flags), options)


def _diff(options: argparse.Namespace) -> int:
    return _print(_load(options, "a").diff(_load(options, "b")), options)


def _extract(options: argparse.Namespace) -> int:
    trace = _load(options)
    return _print(trace.extract(options.dispatch, options.output, allow_kernels=options.allow_kernels), options)


def _view(options: argparse.Namespace) -> int:
    trace = _load(options)
    return _print(trace.view(options.output or trace.path.with_suffix(".html"), check=not options.no_check), options)


def _export(options: argparse.Namespace) -> int:
    return _print(_load(options).export(options.perfetto), options)


def _selftest(options: argparse.Namespace) -> int:
    return _print(selftest(options.device, only=options.only, progress=sys.stderr.isatty()), options)
