"""Compares pm.from_torch and the back end of torch.compile with PyTorch: `scripts/check-models torch WHAT`."""

import argparse
import importlib
import warnings

CHECKS = {
    "draw": "architectures of timm, torchvision and transformers, chosen by a seeded draw",
    "operators": "PyTorch's OpInfo samples, forward and backward",
    "generate": "transformers' generate, through the back end",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/check-models torch", description=__doc__)
    parser.add_argument("what", choices=CHECKS, help="; ".join(f"{name}: {text}" for name, text in CHECKS.items()))
    parser.add_argument("names", nargs="*", help="only these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes that work side by side")
    parser.add_argument("--start", type=int, default=0, help="skip this many architectures or operators")
    parser.add_argument("--count", type=int, default=100, help="of architectures")
    parser.add_argument("--gradients", type=int, default=3, help="compare those of this many architectures in 8")
    parser.add_argument("--samples", type=int, default=1000, help="at most this many for each operator")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64", "bool", "complex64"], help="of the samples")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    options = parser.parse_intermixed_args(argv)
    warnings.simplefilter("ignore")
    return int(not importlib.import_module(f"{__name__}.{options.what}").passes(options))
