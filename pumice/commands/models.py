"""`pumice run` and `pumice bench`, for ONNX models."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pumice.cli import Commands
from pumice.engine.ir.spec import Array
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.ml.io.files import atomic_write
from pumice.ml.onnx import load_onnx
from pumice.tracing import trace

if TYPE_CHECKING:
    from pumice.ml.onnx.graph import NodeArg
    from pumice.ml.onnx.model import OnnxModel

_IMAGES = (".png", ".jpg", ".jpeg", ".webp")
_WARM_UP = 3  # runs after the first, by which time every stage is captured


def register(commands: Commands) -> None:
    runner = commands.add_parser("run", help="run an ONNX model on arrays or images")
    bencher = commands.add_parser("bench", help="time an ONNX model")
    for parser in (runner, bencher):
        parser.add_argument("model", type=Path, help="an .onnx file")
        parser.add_argument(
            "-i",
            "--input",
            action="append",
            default=[],
            metavar="NAME=FILE",
            help="an .npy file or an image; the name may be left out for a model of one input, or an .npz of several",
        )
        parser.add_argument("--dtype", choices=["float16", "float32"], help="compute in this dtype")
        parser.add_argument("--device", help="an index or part of a name, from `pumice devices`")
        parser.add_argument("--mean", type=float, nargs="+", help="subtract from images, whose values run from 0 to 1")
        parser.add_argument("--std", type=float, nargs="+", help="then divide by this; one number, or one a channel")
    runner.add_argument("-o", "--output", type=Path, help="an .npz for every output; an .npy or an image for the first")
    runner.add_argument("--trace", type=Path, metavar="FILE", help="record a trace, with its tensors")
    runner.set_defaults(run=run)
    bencher.add_argument("--shape", action="append", default=[], metavar="NAME=1x3x224x224", help="of a made-up input")
    bencher.add_argument("--runs", type=int, default=20, help="how many are timed (default: 20)")
    bencher.set_defaults(run=bench)


def _engine(device: str | None) -> Engine:
    return default_engine() if device is None else Engine(int(device) if device.isdigit() else device)


def _named(text: str, model: OnnxModel, option: str) -> tuple[NodeArg, str]:
    inputs = model.get_inputs()
    for value in sorted(inputs, key=lambda value: -len(value.name)):
        if text.startswith(f"{value.name}="):
            return value, text[len(value.name) + 1 :]
    if len(inputs) == 1 and ("=" not in text or Path(text).exists()):
        return inputs[0], text
    names = ", ".join(value.name for value in inputs)
    raise ValueError(f"{option} {text} must start with an input's name and '='. The model takes {names}.")


def _read_arrays(path: str) -> Array | dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            f"cannot read {path!r}: it must be a whole .npy or .npz file of numbers, or one of {', '.join(_IMAGES)}"
        ) from None


def _is_channels_last(shape: Sequence[object]) -> bool:
    return len(shape) >= 3 and shape[-1] in (1, 3) and shape[-3] not in (1, 3)


def _read_image(path: str, value: NodeArg, options: argparse.Namespace) -> Array:
    """With the axes, channels and dtype that the input declares. It is not resized."""
    from pumice.photos import read_photo

    planes, last = read_photo(path).colour, _is_channels_last(value.shape)
    channels = value.shape[-1 if last else -3] if len(value.shape) >= 3 else None
    if (channels, len(planes)) == (3, 1):
        planes = planes.repeat(3, 0)
    elif (channels, len(planes)) == (1, 3):
        planes = np.tensordot(np.array([[0.299, 0.587, 0.114]], np.float32), planes, 1)
    for name, apply in (("mean", np.subtract), ("std", np.divide)):
        if (numbers := getattr(options, name)) is not None:
            if (
                len(numbers) not in (1, len(planes))
                or (name == "std" and 0 in numbers)
                or value.type == "tensor(uint8)"
            ):
                raise ValueError(
                    f"--{name} {numbers} must be 1 or {len(planes)} usable numbers, for an input of floats"
                )
            planes = apply(planes, np.array(numbers, np.float32)[:, None, None])
    image: Array = planes.transpose(1, 2, 0) if last else planes
    image = image if len(value.shape) == 3 else image[None]
    return (np.rint(image * 255) if value.type == "tensor(uint8)" else image).astype(value.dtype)


def _feed(model: OnnxModel, options: argparse.Namespace) -> dict[str, Array]:
    feed: dict[str, Array] = {}
    for text in options.input:
        if text.endswith(".npz") and "=" not in Path(text).name and isinstance(arrays := _read_arrays(text), dict):
            feed |= arrays
            continue
        value, path = _named(text, model, "--input")
        array = _read_image(path, value, options) if path.lower().endswith(_IMAGES) else _read_arrays(path)
        if isinstance(array, dict):
            raise ValueError(f"--input {text}: an .npz file names its own arrays. Write --input {path}")
        feed[value.name] = array
    return feed


def _write(path: Path, outputs: dict[str, Array]) -> None:
    name, first = next(iter(outputs.items()))
    if path.suffix.lower() in _IMAGES:
        from pumice.photos import Photo, write_photo

        planes = first[0] if first.ndim == 4 and len(first) == 1 else first
        planes = planes.transpose(2, 0, 1) if planes.ndim == 3 and _is_channels_last(planes.shape) else planes
        if planes.ndim != 3 or len(planes) not in (1, 3):
            raise ValueError(f"output {name!r} has shape {first.shape}, which is not one image. Write an .npz file.")
        write_photo(path, Photo(planes.astype(np.float32) / np.float32(255 if planes.dtype == np.uint8 else 1)))
        return
    with atomic_write(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, first)
            return
        # np.savez takes names as keywords, and would mistake an output named "file" for its own.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def run(options: argparse.Namespace) -> int:
    if (output := options.output) is not None:
        if output.suffix.lower() not in (".npz", ".npy", *_IMAGES):
            raise ValueError(f"--output {output} must end in .npz, .npy, {', '.join(_IMAGES)}")
        if not output.parent.is_dir():
            raise ValueError(f"--output {output}: there is no folder {output.parent}")
    model = load_onnx(options.model, options.dtype, _engine(options.device))
    feed = _feed(model, options)
    with trace(options.trace, data=True) if options.trace else contextlib.nullcontext():
        outputs = dict(zip((value.name for value in model.get_outputs()), model.run(None, feed), strict=True))
    if output is not None:
        _write(output, outputs)
    for name, array in outputs.items():
        extremes = f", from {float(array.min()):.6g} to {float(array.max()):.6g}" if array.size else ""
        print(f"{name}: {array.dtype}{list(array.shape)}{extremes}")
    return 0


def _made_up(value: NodeArg, text: str | None) -> Array:
    """Normal floats; ones otherwise, which are a valid index, length and mask."""
    if text is not None:
        sizes = text.replace(",", "x").split("x") if text else []
        if not all(size.isdecimal() for size in sizes):
            raise ValueError(f"--shape {value.name}={text} must be whole numbers, such as 1x3x224x224")
        shape = list(map(int, sizes))
    elif value.has_rank and all(isinstance(size, int) for size in value.shape[1:]):
        shape = [size if isinstance(size, int) else 1 for size in value.shape]
    else:
        example = "x".join(str(size if isinstance(size, int) else 64 if i else 1) for i, size in enumerate(value.shape))
        raise ValueError(
            f"input {value.name!r} has the open shape {value.shape}. "
            f"Give --shape {value.name}={example or '1x64'}, or --input {value.name}=FILE."
        )
    assert value.dtype is not None
    values = np.random.default_rng(0).standard_normal(shape) if value.dtype.kind == "f" else np.ones(shape)
    return np.asarray(values, value.dtype)


def bench(options: argparse.Namespace) -> int:
    if options.runs < 1:
        raise ValueError(f"--runs must be at least 1, not {options.runs}")
    engine, start = _engine(options.device), time.perf_counter()
    model = load_onnx(options.model, options.dtype, engine)
    loading, feed = time.perf_counter() - start, _feed(model, options)
    shapes = {value.name: text for value, text in (_named(one, model, "--shape") for one in options.shape)}
    feed |= {v.name: _made_up(v, shapes.get(v.name)) for v in model.get_inputs() if v.name not in feed}
    seconds = []
    for _ in range(1 + _WARM_UP + options.runs):
        start = time.perf_counter()
        model.run(None, feed)
        seconds.append(time.perf_counter() - start)
    timed, graphs = [1e3 * one for one in seconds[1 + _WARM_UP :]], list(model.graphs())
    weights = sum(x.size * x.dtype.itemsize for x in model.state_dict().values())
    activations = sum(arena.nbytes for graph in graphs for arena in graph.arenas)
    lines = {
        "device": f"{engine.device.name}, driver {engine.device.driver}",
        "inputs": ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in feed.items()),
        "load": f"{loading:.3f} s",
        "first result": f"{seconds[0]:.3f} s",
        "run": f"{statistics.median(timed):.3f} ms (median of {len(timed)}, from {min(timed):.3f} to {max(timed):.3f})",
        "memory": f"{weights / 2**20:.1f} MiB of weights, {activations / 2**20:.1f} MiB of activations",
    }
    for label, text in lines.items():
        print(f"{label:<14}{text}")
    return 0
