"""Runs the benchmarks and prints a table for each. docs/benchmarks.md has the method."""

import argparse
import gc
import importlib
import json
import sys
import time
import traceback
from pathlib import Path

import choices
import torch

import pumice as pm

SECTIONS = (
    "inference",
    "training",
    "layers",
    "products",
    "attention",
    "operators",
    "bandwidth",
    "host",
    "tracing",
    "imported",
    "front_ends",
    "dynamic",
    "published",
    "video",
    "engines",
    "generation",
    "files",
)


def cell(value):
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def show(row, previous):
    """As a line of a table. Columns whose names start with an underscore are details for the JSON alone."""
    columns = [key for key in row if not key.startswith("_")]
    if previous is None or list(previous) != list(row):
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    print(f"| {' | '.join(cell(row[key]) for key in columns)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--json", type=Path, help="write every row there, with each network's profile")
    parser.add_argument("--only", nargs="+", default=(), metavar="NAME", help="the cases whose names hold one of these")
    parser.add_argument("--tune", action="store_true", help="call engine.tune() on the networks; it takes minutes")
    parser.add_argument("--files", type=Path, metavar="FOLDER", help="what scripts/check-models --save has written")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is named {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    choices.ONLY, choices.TUNE, choices.FILES = tuple(options.only), options.tune, options.files
    device = pm.default_engine().device
    peer = f"CUDA, cuDNN {torch.backends.cudnn.version()}" if torch.cuda.is_available() else "the CPU"
    results = {"device": f"{device.name}, {device.driver}; PyTorch {torch.__version__} on {peer}"}
    print(results["device"], flush=True)
    failed = False
    gc.freeze()  # PyTorch's millions of objects would make each collection slow
    for section in options.sections or SECTIONS:
        started, rows = time.perf_counter(), results.setdefault(section, [])
        print(f"\n## {section}", flush=True)
        try:
            # Each row is shown and saved as it comes, so that a run that is cut short loses only the rest.
            for row in importlib.import_module(section).run():
                show(row, rows[-1] if rows else None)
                rows.append(row)
                if options.json:
                    (new := options.json.with_suffix(".new")).write_text(
                        json.dumps(results, indent=1, ensure_ascii=False)
                    )
                    new.replace(options.json)
        except (Exception, SystemExit):  # the other sections' figures are still worth having
            traceback.print_exc()
            failed = True
        print(f"\n({time.perf_counter() - started:.0f} s)")
        gc.collect()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
