"""`pumice upscale`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pumice.commands import Commands
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.engine.runtime.executable import Executable
from pumice.ml.io.files import why_unwritable
from pumice.tracing.record import trace

if TYPE_CHECKING:
    from pumice.photos import Photo
    from pumice.upscaling.published import Upscaler
    from pumice.upscaling.zero_shot import Upscaled

STEPS_AHEAD = 10  # The host waits for the device this often, so that the progress bar shows finished steps.


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "upscale",
        help="enlarge a photo with a network trained on that photo alone",
        description="Train a small network on one photo, and enlarge the photo with it; or use a --model.",
    )
    parser.add_argument("photo", nargs="?", help="a JPEG, PNG or WebP file (default: a scikit-image sample)")
    result = parser.add_mutually_exclusive_group()
    result.add_argument(
        "-o", "--output", metavar="FILE", help="a .png, .jpg or .webp file (default: NAME-2x.png, here)"
    )
    result.add_argument(
        "--score",
        action="store_true",
        help="write no photo; shrink it, enlarge it again, and compare with Lanczos (default: four samples)",
    )
    parser.add_argument("--noise", type=float, default=0, help="with --score: add noise of so many levels out of 255")
    parser.add_argument("--jpeg", type=int, metavar="QUALITY", help="with --score: compress the shrunk photo")
    parser.add_argument("--model", metavar="FILE", help="train nothing, and use this ONNX upscaler")
    parser.add_argument("--blend", action="store_true", help="approximate a --model that cannot be tiled exactly")
    parser.add_argument("--scale", type=float, help="from 1.5 to 4 (default: 2, or the model's own)")
    parser.add_argument("--steps", type=int, help="training steps (default: 500, or fewer for a small photo)")
    parser.add_argument("--seed", type=int, default=0, help="for the first weights and the crops (default: 0)")
    parser.add_argument("--device", help="an index or part of a name, from `pumice devices`")
    parser.add_argument("--show-dispatches", action="store_true", help="print the dispatches of one training step")
    parser.add_argument("--trace", metavar="FILE", help="record the last training step in this .pmtrace file")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    with contextlib.nullcontext() if options.device is None else Engine(options.device):
        _run(options)
    return 0


def _run(options: argparse.Namespace) -> None:
    from pumice.photos import read_photo
    from pumice.upscaling.scoring import SAMPLES, sample_photo
    from pumice.upscaling.zero_shot import enlarged_size

    if (options.noise or options.jpeg is not None) and not options.score:
        raise ValueError("--noise and --jpeg spoil the photo for --score. A photo's own flaws are found without them.")
    if options.photo is None:
        photos = {name: sample_photo(name) for name in (SAMPLES if options.score else SAMPLES[:1])}
    else:
        photos = {Path(options.photo).stem: read_photo(options.photo)}
    name, photo = next(iter(photos.items()))
    options.upscaler = None if options.model is None else _load(options)
    if options.scale is None and options.upscaler is not None:
        options.scale = options.upscaler.scale
        size = photo.size[0] * options.scale, photo.size[1] * options.scale
    else:
        options.scale = 2.0 if options.scale is None else options.scale
        size = enlarged_size(photo, options.scale)
    if options.trace and (problem := why_unwritable(options.trace)):
        raise ValueError(f"cannot write the trace {options.trace!r}: {problem}")
    result = _score(photos, options) if options.score else _write(name, photo, size, options)
    if options.show_dispatches and result.step is not None:
        print("", *_describe(result.step), sep="\n")
    if options.trace and result.step is None:
        print(f"Nothing was trained, so {options.trace} was not written.")


def _load(options: argparse.Namespace) -> Upscaler:
    from pumice.upscaling.published import Upscaler

    if options.steps is not None or options.trace or options.show_dispatches:
        raise ValueError("--steps, --trace and --show-dispatches are about training, and with --model there is none")
    return Upscaler(options.model)


def _upscale(photo: Photo, size: tuple[int, int], options: argparse.Namespace) -> Upscaled:
    from pumice.upscaling.zero_shot import Upscaled, upscale

    if options.upscaler is not None:
        return Upscaled(
            options.upscaler.enlarge(photo, size, f"Enlarging on {default_engine().device.name}", options.blend),
            None,
            None,
        )
    return upscale(photo, size, options.steps, options.seed, functools.partial(_watch, trace_path=options.trace))


def _watch(steps: int, trace_path: str | None) -> Iterator[contextlib.AbstractContextManager[Any]]:
    from tqdm import tqdm

    engine = default_engine()
    for step in tqdm(range(steps), f"Training on {engine.device.name}", unit="step"):
        yield trace(trace_path) if trace_path and step == steps - 1 else contextlib.nullcontext()
        if step % STEPS_AHEAD == 0:
            engine.synchronize()


def _write(name: str, photo: Photo, size: tuple[int, int], options: argparse.Namespace) -> Upscaled:
    from pumice.photos import check_destination, write_photo
    from pumice.upscaling.zero_shot import MIN_SIDE

    path = f"{name}-{options.scale:g}x.png" if options.output is None else options.output
    check_destination(path, photo, size)
    result = _upscale(photo, size, options)
    write_photo(path, result.photo)
    if result.degradation:
        print(f"Trained to remove {result.degradation}, as estimated from the photo.")
    if options.model is not None:
        print(f"The model enlarges {options.upscaler.scale}×.")
    elif result.held_out is None:
        print(f"A photo with a side under {MIN_SIDE} pixels is too small to learn from, so this is plain Lanczos.")
    elif result.learnt:
        print(f"On held-out parts of the halved photo, the network beats Lanczos by {result.held_out:.2f} dB.")
        if result.strength < 1:
            print(f"The photo is soft or compressed, so it gets {result.strength:.0%} of the network's detail.")
    else:
        print(f"The network does not beat Lanczos on this photo ({result.held_out:+.2f} dB), so this is plain Lanczos.")
    print(f"Wrote {path}, {size[1]}×{size[0]}.")
    return result


def _score(photos: dict[str, Photo], options: argparse.Namespace) -> Upscaled:
    from pumice.upscaling.scoring import score

    scores = {
        name: score(photo, options.scale, functools.partial(_upscale, options=options), options.noise, options.jpeg)
        for name, photo in photos.items()
    }
    width = max(map(len, ("PSNR, dB", *scores)))
    print(f"{'PSNR, dB':{width}}  Lanczos  Pumice   Gain")
    for name, one in scores.items():
        note = "" if one.result.learnt or options.model else "  (the network was not used)"
        print(f"{name:{width}}  {one.lanczos:7.2f}  {one.pumice:6.2f}  {one.gain:+5.2f}{note}")
    print(f"Mean gain at {options.scale:g}×: {statistics.mean(one.gain for one in scores.values()):+.2f} dB")
    return one.result


def _describe(step: Executable) -> Iterator[str]:
    semantics = sum(len(launch.semantics) for launch in step.launches)
    computes = sum(len(launch.plan.dispatches) for launch in step.launches)
    yield f"One captured training step: {semantics} SemanticDispatches in {computes} ComputeDispatches."
    yield "Those joined by + are fused, and share the kernels below them."
    for number, launch in enumerate(step.launches, 1):
        if not launch.semantics:
            yield f"{number:3} {launch.plan.label}"
        for i, semantic in enumerate(launch.semantics):
            inputs, outputs = (
                ", ".join(f"{view.dtype}{list(view.shape)}" for view in views)
                for views in (semantic.inputs, semantic.outputs)
            )
            yield f"{'+' if i else number:>3} {semantic.contract.name}({inputs}) -> {outputs}"
        for dispatch in launch.plan.dispatches:
            reads, writes = (
                " ".join(binding.name for binding in dispatch.bindings if binding.access == access) or "nothing"
                for access in ("read", "write")
            )
            groups = "×".join(map(str, dispatch.workgroups))
            yield f"        {dispatch.kernel.name}.comp: {groups} workgroups, reads {reads}, writes {writes}"
