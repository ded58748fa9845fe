"""The commands that work on traces, and `pumice selftest`. Those that judge exit 1 on a finding."""

from __future__ import annotations

import argparse
import json
import re
import sys
from typing import TYPE_CHECKING

import pumice as pm
from pumice.commands import Commands
from pumice.engine.traces.archive import MEMORY_LIMIT

if TYPE_CHECKING:
    from pumice.tracing.reports import Report

FINDING = 1
_DEVICE = "an index or part of a name; `pumice devices` lists them"
_KERNELS = "run GLSL that the trace holds; only for a file that you trust"


def register(commands: Commands) -> None:
    def command(name: str, summary: str, *traces: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.set_defaults(run=_show if name == "show" else _print, command=name)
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

    parser = command("show", "list a trace's operators and kernels, and its time by operator", "trace")
    parser.add_argument("--summary", action="store_true", help="leave out the tree")
    command("check", "name the first dispatch whose recorded result is wrong", "trace")
    parser = command("replay", "run a trace on a device here, and compare with the recording", "trace")
    parser.add_argument("--device", help=_DEVICE)
    parser.add_argument("--reference", action="store_true", help="compare with the float64 references instead")
    parser.add_argument("--same-variants", action="store_true", help="use the recorded kernel variants where possible")
    parser.add_argument("--allow-kernels", action="store_true", help=_KERNELS)
    command("diff", "find where two traces differ, in structure, value and time", "a", "b")
    parser = command("extract", "write a small trace and a script that reproduce one dispatch", "trace")
    parser.add_argument("dispatch", type=int, help="its number, as show and check give it")
    parser.add_argument("-o", "--output", help="the small trace, or a folder (default: dispatch-N.pmtrace)")
    parser.add_argument("--allow-kernels", action="store_true", help=_KERNELS)
    parser = command("view", "write a trace as one page for a browser", "trace")
    parser.add_argument("-o", "--output", help="the page (default: the trace's name, with .html)")
    parser.add_argument("--no-check", action="store_true", help="do not run check to mark wrong dispatches")
    parser = command("export", "write a trace's times for another tool", "trace")
    parser.add_argument("--perfetto", required=True, metavar="FILE", help="as Chrome trace JSON")
    parser = command("selftest", "test every kernel variant of a device against the references")
    parser.add_argument("--device", help=_DEVICE)
    parser.add_argument("--only", nargs="+", default=(), metavar="CONTRACT", help="keep to these contracts")


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9]\d*)([KMGT]?)", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1000000, 512M or 8G")
    return int(match[1]) << 10 * ("", "K", "M", "G", "T").index(match[2])


def _load(options: argparse.Namespace, name: str = "trace") -> pm.Trace:
    return pm.Trace.load(getattr(options, name), memory_limit=options.memory_limit)


def _print(options: argparse.Namespace) -> int:
    report = _report(options)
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


def _report(options: argparse.Namespace) -> Report:
    match options.command:
        case "check":
            return _load(options).check()
        case "replay":
            flags = {name: getattr(options, name) for name in ("allow_kernels", "reference", "same_variants")}
            return _load(options).replay(options.device, **flags)
        case "diff":
            return _load(options, "a").diff(_load(options, "b"))
        case "extract":
            return _load(options).extract(options.dispatch, options.output, allow_kernels=options.allow_kernels)
        case "view":
            trace = _load(options)
            return trace.view(options.output or trace.path.with_suffix(".html"), check=not options.no_check)
        case "export":
            return _load(options).export(options.perfetto)
    return pm.selftest(options.device, only=options.only, progress=sys.stderr.isatty())
