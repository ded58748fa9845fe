"""Converts drawn architectures with one call, and compares another, of other sizes, with PyTorch's."""

from __future__ import annotations

import argparse
import collections
import time
from concurrent.futures import FIRST_COMPLETED, wait
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import pumice as pm
from pumice.ml.torch import nests
from torch_checks import architectures
from torch_checks.architectures import Call
from torch_checks.running import said, workers

if TYPE_CHECKING:
    from pumice.ml.torch.model import TorchModel

Key = tuple[Any, ...]  # the indices and names that lead to a leaf

TOLERANCE = 2e-3  # of a tensor's largest value
FLOAT64_TOLERANCE = 1e-4
WANTED = {"right": 0.95, "gradients": 0.3}  # as shares of the count


def leaves(value: object) -> dict[Key, Any]:
    layout = nests.flatten(value, lambda x: isinstance(x, torch.Tensor | pm.Matrix), found := [])
    return {path: found[i] for i, path in nests.paths(layout)}


def assert_near(
    got: pm.Matrix, want: torch.Tensor, what: str, tolerance: float = TOLERANCE, floor: float = 0.0
) -> None:
    got, want = got.numpy(), (torch.view_as_real(want) if want.is_complex() else want).detach().numpy()
    assert got.shape == want.shape, f"{what} has shape {got.shape}, not {want.shape}"
    scale = max(np.abs(want[np.isfinite(want)].astype(float)).max(initial=0), floor)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale + 1e-7, err_msg=what)


def on_device(model: TorchModel, call: Call) -> dict[Key, pm.Matrix]:
    args, kwargs = tree_map_only(torch.Tensor, pm.matrix, call)
    return leaves(model(*args, **kwargs))


def compare_gradients(module: torch.nn.Module, model: TorchModel, call: Call, tolerance: float) -> None:
    wanted, got = leaves(module(*call[0], **call[1])), on_device(model, call)
    seeds = {path: torch.randn_like(y) for path, y in wanted.items() if y.requires_grad and y.is_floating_point()}
    module.zero_grad()
    sum((wanted[path] * seed).sum() for path, seed in seeds.items()).backward()
    sum((got[path] * pm.matrix(seed)).sum() for path, seed in seeds.items()).backward()
    theirs = {name: x.grad for name, x in module.named_parameters() if x.grad is not None and x.numel()}
    floor = 1e-3 * max(grad.abs().max().item() for grad in theirs.values())  # some are zero but for rounding
    for name, x in model.named_parameters():
        if name in theirs:
            grad = pm.zeros_like(x) if x.grad is None else x.grad
            assert_near(grad, theirs[name].to_dense(), f"{name}'s gradient", tolerance, floor)


def converted(module: torch.nn.Module, example: Call) -> tuple[TorchModel, float]:
    """The model, and the processor time of converting as a multiple of that of the export which it kept."""
    export, seconds = torch.export.export, []

    def timed(*args: Any, **kwargs: Any) -> torch.export.ExportedProgram:
        start = time.process_time()
        program = export(*args, **kwargs)
        seconds.append(time.process_time() - start)
        return program

    with mock.patch.object(torch.export, "export", timed):
        start = time.process_time()
        return pm.from_torch(module, *example), (time.process_time() - start) / seconds[-1]


def compare(
    module: torch.nn.Module, example: Call, other: Call, wanted: dict[Key, torch.Tensor], with_gradients: bool
) -> str:
    model, ratio = converted(module, example)
    assert list(model.state_dict()) == list(module.state_dict()), "the state has other keys"
    with pm.no_grad():
        got = on_device(model, other)
    assert got.keys() == wanted.keys(), "the results have other names"
    for path, want in wanted.items():
        assert_near(got[path], want, str(path))
    notes = [f"{ratio:.2f}x export's time", *["exported again for the other sizes"] * (len(model._variants) > 1)]
    if with_gradients:
        try:
            compare_gradients(module, model, other, TOLERANCE)
        except AssertionError:
            # Rounding may put one of millions of inputs on the other side of a ReLU's kink. In float64 it does not.
            other = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, other)
            compare_gradients(module.double(), pm.from_torch(module, *other), other, FLOAT64_TOLERANCE)
            notes.append("gradients differ in float32")
    return ", ".join(["outputs and gradients match" if with_gradients else "outputs match", *notes])


def check(place: int, library: str, name: str, options: argparse.Namespace) -> list[str]:
    """The verdicts. An architecture counts if PyTorch itself runs it as it was made, twice alike."""
    start, with_gradients = time.perf_counter(), place % 8 < options.gradients
    try:
        module, example, other = architectures.build(library, name, options.seed)
        with torch.no_grad():
            wanted, again = (leaves(module(*other[0], **other[1])) for _ in range(2))
        assert wanted and all(y.equal(again[path]) for path, y in wanted.items()), "its results are random or NaN"
    except Exception as error:
        print(f"{place}: {library} {name} is left out: {said(error, options)[:100]}", flush=True)
        return []
    try:
        detail = compare(module, example, other, wanted, with_gradients)
        verdicts = ["right", *["gradients"] * with_gradients]
    except Exception as error:
        is_refusal = "from_torch:" in str(error)
        verdicts = ["WRONG" if isinstance(error, AssertionError) else "refused" if is_refusal else "FAILED"]
        detail = f"{verdicts[0]}: {said(error, options)}"
    print(f"{place}: {library} {name}, {time.perf_counter() - start:.0f} s: {detail}", flush=True)
    return [library, "all", *verdicts]


def passes(options: argparse.Namespace) -> bool:
    drawn = architectures.drawn(options.seed)
    if unknown := set(options.names) - {name for _, name in drawn}:
        raise SystemExit(
            f"no architecture is named {', '.join(sorted(unknown))}; "
            "give a model type of transformers, or a source file of timm's or torchvision's models"
        )
    waiting = list(enumerate(drawn))[options.start :]
    waiting = [(place, *pair) for place, pair in reversed(waiting) if not options.names or pair[1] in options.names]
    counts, running = collections.Counter(), set()
    with workers(options) as pool:
        while True:
            while waiting and len(running) < min(options.jobs, options.count - counts["all"]):
                running.add(pool.submit(check, *waiting.pop(), options))
            if not running:
                break
            done, running = wait(running, return_when=FIRST_COMPLETED)
            counts.update(verdict for one in done for verdict in one.result() or ["left out"])
    print(f"Of {counts['all']} architectures: {dict(sorted(counts.items()))}")
    wanted = WANTED if options.gradients / 8 >= WANTED["gradients"] else {"right": WANTED["right"]}
    is_enough = options.names or all(counts[key] >= share * counts["all"] for key, share in wanted.items())
    return bool(counts["all"] and is_enough) and not (counts["WRONG"] or counts["FAILED"])
