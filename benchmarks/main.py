"""Runs the benchmarks and prints a table for each. docs/performance.md has the method and the current figures."""

import argparse
import gc
import importlib
import json
import sys
import time
import traceback
from pathlib import Path

import torch

import pumice as pm

SECTIONS = "inference", "training", "layers", "bandwidth", "host", "tracing", "imported", "engines"


def cell(value):
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def table(rows):
    """Columns whose names start with an underscore are details for the JSON alone."""
    columns = list(dict.fromkeys(key for row in rows for key in row if not key.startswith("_")))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key)) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--json", type=Path, help="write every row there, with each network's profile")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is named {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    device = pm.default_engine().device
    peer = f"CUDA, cuDNN {torch.backends.cudnn.version()}" if torch.cuda.is_available() else "the CPU"
    results = {"device": f"{device.name}, {device.driver}; PyTorch {torch.__version__} on {peer}"}
    print(results["device"], flush=True)
    failed = False
    for section in options.sections or SECTIONS:
        started = time.perf_counter()
        try:
            results[section] = importlib.import_module(section).run()
        except (Exception, SystemExit):  # the other sections' figures are still worth having
            traceback.print_exc()
            failed = True
            continue
        print(f"\n## {section} ({time.perf_counter() - started:.0f} s)\n\n{table(results[section])}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1, ensure_ascii=False))
        gc.collect()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
