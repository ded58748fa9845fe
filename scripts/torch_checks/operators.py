"""Every sample of PyTorch's OpInfo table. An operator is claimed unless the conversion refuses it by name."""

import argparse
import collections
import itertools
import random

import aten_cases
import torch

from pumice.ml.torch.table import OPERATORS
from torch_checks.running import said, workers


def check(name: str, dtype: str, options: argparse.Namespace) -> tuple[collections.Counter[str], set[str]]:
    """How many samples had each verdict, and the entries of our table that they used."""
    op, counts, used = aten_cases.table()[name], collections.Counter(), set()
    try:
        samples = aten_cases.samples(op, getattr(torch, dtype))
    except Exception:
        samples = []
    for sample in random.Random(options.seed).sample(samples, min(options.samples, len(samples))):
        try:
            used |= aten_cases.check(op, sample)
            counts["right"] += 1
        except aten_cases.Untraceable as error:
            if not counts["not traced by PyTorch"]:
                print(f"{name} in {dtype} is not traced: {said(error, options)[:150]}")
            counts["not traced by PyTorch"] += 1
        except aten_cases.Refused as error:
            if not counts["refused"]:
                print(f"{name} in {dtype} is refused: {str(error)[:150]}", flush=True)
            counts["refused"] += 1
        except Exception as error:
            counts[verdict := "WRONG" if isinstance(error, AssertionError) else "FAILED"] += 1
            print(f"{name} in {dtype} {verdict}: {said(error, options)}\n    {sample.summary()[12:260]}", flush=True)
    return counts, used


def passes(options: argparse.Namespace) -> bool:
    total, unused = collections.Counter(), set(OPERATORS)
    names = options.names or list(aten_cases.table())[options.start :]
    with workers(options) as pool:
        for dtype in options.dtypes:
            counts = collections.Counter()
            for own, used in pool.map(check, names, itertools.repeat(dtype), itertools.repeat(options)):
                counts, unused = counts + own, unused - used
            print(f"Of {counts.total()} samples in {dtype}: {dict(counts)}", flush=True)
            total += counts
    if not options.names:
        print("Never used:", *sorted(name for name in unused if not name.startswith(("python", "prims"))))
    return not (total["WRONG"] or total["FAILED"])
