"""`pumice run` and `pumice bench`, for ONNX files and saved modules."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pumice.commands import Commands
from pumice.commands.traces import FINDING
from pumice.engine.ir.spec import Array
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.ml.io.files import atomic_write, why_unwritable
from pumice.ml.io.models import load_model
from pumice.tracing.record import trace

if TYPE_CHECKING:
    from pumice.ml.models.feeds import NodeArg
    from pumice.ml.onnx.model import OnnxModel
    from pumice.ml.torch.model import TorchModel
    from pumice.photos import Photo

_IMAGES = (".png", ".jpg", ".jpeg", ".webp")
_NPY, _NPZ = b"\x93N", b"PK"  # Input files are told apart by their first two bytes, whatever their names.
_WARM_UP = 3  # Untimed runs after the first, which give the model time to be captured.


def register(commands: Commands) -> None:
    runner = commands.add_parser("run", help="run a model on arrays or images")
    bencher = commands.add_parser("bench", help="time a model")
    for parser in (runner, bencher):
        parser.add_argument("model", type=Path, help="an .onnx file, or a module from pm.save_model")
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
    return default_engine() if device is None else Engine(device)


def _named(text: str, model: OnnxModel | TorchModel, option: str) -> tuple[NodeArg, str]:
    inputs = model.get_inputs()
    for value in sorted(inputs, key=lambda value: -len(value.name)):
        if text.startswith(f"{value.name}="):
            return value, text[len(value.name) + 1 :]
    if len(inputs) == 1 and ("=" not in text or Path(text).exists()):
        return inputs[0], text
    names = ", ".join(value.name for value in inputs)
    raise ValueError(f"{option} {text} must start with an input's name and '='. The model takes {names}.")


def _signature(path: str) -> bytes:
    if not Path(path).is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(2)


def _read_file(path: str) -> Array | dict[str, Array] | Photo:
    refusal = f"cannot read {path!r}: it must be a whole .npy or .npz file of numbers, or a JPEG, PNG or WebP image"
    if _signature(path) not in (_NPY, _NPZ):
        from pumice.photos import PhotoError, read_photo

        try:
            return read_photo(path)
        except PhotoError:
            if path.lower().endswith(_IMAGES):
                raise
            raise ValueError(refusal if Path(path).exists() else f"there is no file {path!r}") from None
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
    # NumPy parses the header as Python, so a damaged one can raise a parser's errors.
    except (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error):
        raise ValueError(refusal) from None
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}


def _is_channels_last(shape: Sequence[object]) -> bool:
    return len(shape) >= 3 and (
        (shape[-1] in (1, 3) and shape[-3] not in (1, 3)) or (shape[-1] == 4 and shape[-3] not in (1, 3, 4))
    )


def _image_input(photo: Photo, value: NodeArg, options: argparse.Namespace) -> Array:
    """Give the photo the axes, channels and dtype that the input declares. It is not resized."""
    planes, last = photo.colour, _is_channels_last(value.shape)
    takes_bytes = value.dtype is not None and value.dtype.kind in "iu"
    channels = value.shape[-1 if last else -3] if len(value.shape) >= 3 else None
    if channels in (3, 4):
        planes = np.broadcast_to(planes, (3, *photo.size))
        if channels == 4:
            planes = np.concatenate([planes, np.ones_like(planes[:1]) if photo.alpha is None else photo.alpha])
    elif (channels, len(planes)) == (1, 3):
        planes = np.tensordot(np.array([[0.299, 0.587, 0.114]], np.float32), planes, 1)
    for name, apply in (("mean", np.subtract), ("std", np.divide)):
        if (numbers := getattr(options, name)) is not None:
            if len(numbers) not in (1, len(planes)) or (name == "std" and 0 in numbers) or takes_bytes:
                raise ValueError(
                    f"--{name} {numbers} must be 1 or {len(planes)} usable numbers, for an input of floats"
                )
            planes = apply(planes, np.array(numbers, np.float32)[:, None, None])
    image: Array = planes.transpose(1, 2, 0) if last else planes
    image = image if len(value.shape) == 3 else image[None]
    if value.type == "tensor(int8)":
        raise ValueError(f"input {value.name!r} is int8, which cannot hold an image's bytes. Give an .npy file.")
    return (np.rint(image * 255) if takes_bytes else image).astype(value.dtype)


def _feed(model: OnnxModel | TorchModel, options: argparse.Namespace) -> tuple[dict[str, Array], int]:
    """The inputs by name, and the most bits that an image among them has."""
    feed: dict[str, Array] = {}
    bit_depth = 8
    for text in options.input:
        if _signature(text) == _NPZ and isinstance(arrays := _read_file(text), dict):
            feed |= arrays
            continue
        if "=" not in text and not Path(text).exists():
            raise ValueError(f"there is no file {text!r}")
        value, path = _named(text, model, "--input")
        if isinstance(given := _read_file(path), dict):
            raise ValueError(f"--input {text}: an .npz file names its own arrays. Write --input {path}")
        if isinstance(given, np.ndarray):
            feed[value.name] = given
        else:
            feed[value.name], bit_depth = _image_input(given, value, options), max(bit_depth, given.bit_depth)
    return feed, bit_depth


def _require_image(name: str, shape: Sequence[object]) -> None:
    """Refuse an output that cannot be one image. Sizes that are not known yet pass."""
    if len(shape) in (3, 4):
        batch, channels = shape[0] if len(shape) == 4 else 1, shape[-1 if _is_channels_last(shape) else -3]
        if (batch == 1 or not isinstance(batch, int)) and (channels in (1, 3, 4) or not isinstance(channels, int)):
            return
    raise ValueError(f"output {name!r} has shape {tuple(shape)}, which is not one image. Write an .npz file.")


def _write_image(path: Path, name: str, output: Array, bit_depth: int) -> None:
    from pumice.photos import Photo, write_photo

    _require_image(name, output.shape)
    planes = output[0] if output.ndim == 4 else output
    planes = planes.transpose(2, 0, 1) if _is_channels_last(planes.shape) else planes
    white = 255 if planes.dtype.kind in "iu" else 1
    planes = planes.astype(np.float32) / np.float32(white)
    # Networks overshoot a little at edges. Much more means another range, and clamping would lose the picture.
    if np.count_nonzero(np.abs(planes - 0.5) > 0.75) > planes.size / 10:
        raise ValueError(
            f"output {name!r} runs from {output.min():.6g} to {output.max():.6g}, but an image holds 0 to {white}. "
            "Write an .npy file."
        )
    write_photo(path, Photo(planes[:3], planes[3:] if len(planes) == 4 else None, bit_depth))


def _write(path: Path, outputs: dict[str, Array], bit_depth: int) -> None:
    name, first = next(iter(outputs.items()))
    if path.suffix.lower() in _IMAGES:
        _write_image(path, name, first, bit_depth)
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
    if (output := options.output) is not None and output.suffix.lower() not in (".npz", ".npy", *_IMAGES):
        raise ValueError(f"--output {output} must end in .npz, .npy, {', '.join(_IMAGES)}")
    for path in (output, options.trace):
        if path is not None and (problem := why_unwritable(path)):
            raise ValueError(f"cannot write {str(path)!r}: {problem}")
    model = load_model(options.model, options.dtype, _engine(options.device))
    if output is not None and output.suffix.lower() in _IMAGES and (first := model.get_outputs()[0]).has_rank:
        _require_image(first.name, first.shape)
    feed, bit_depth = _feed(model, options)
    with trace(options.trace, data=True) if options.trace else contextlib.nullcontext():
        outputs = dict(zip((value.name for value in model.get_outputs()), model.run(None, feed), strict=True))
    spoilt = _with_nan(outputs)
    if output is not None and not (output.suffix.lower() in _IMAGES and next(iter(outputs)) in spoilt):
        _write(output, outputs, bit_depth)
    for name, array in outputs.items():
        extremes = f", from {float(array.min()):.6g} to {float(array.max()):.6g}" if array.size else ""
        print(f"{name}: {array.dtype}{list(array.shape)}{extremes}")
    if spoilt:
        print(
            f"pumice run: output {spoilt[0]!r} holds NaN.",
            *_origin_of_nan(model, feed, options.trace),
            sep="\n",
            file=sys.stderr,
        )
    return FINDING if spoilt else 0


def _with_nan(arrays: Mapping[str, Any]) -> list[str]:
    return [name for name, x in arrays.items() if x.dtype.kind == "f" and np.isnan(np.asarray(x)).any()]


def _origin_of_nan(model: OnnxModel | TorchModel, feed: dict[str, Array], path: Path | None) -> list[str]:
    """Without a trace of the run, the model runs once more under one."""
    from pumice.engine.traces.reader import Contents
    from pumice.ml import load_contracts
    from pumice.tracing.check import first_non_finite
    from pumice.tracing.reports import printable

    for kind, arrays in (("Input", feed), ("The weight", model.state_dict())):
        if names := _with_nan(arrays):
            return [f"{kind} {names[0]!r} holds NaN already."]
    load_contracts()
    try:
        with tempfile.TemporaryDirectory() as folder:
            if path is None:
                with trace(path := Path(folder, "run.pmtrace"), data=True):
                    model.run(None, feed)
            finding = first_non_finite(Contents(path, sys.maxsize))
    except (OSError, ValueError, MemoryError) as error:
        return [f"Its origin was not found ({error}). Run with --trace FILE, and then: pumice check FILE"]
    if finding is None:
        return ["No operator made it from other numbers, so a constant of the model holds it."]
    return list(map(printable, finding.lines("First NaN or infinity")))


def _made_up(value: NodeArg, text: str | None) -> Array:
    """Make up an input. Floats are random; other types are ones, which are valid as an index, a length or a mask."""
    if text is not None:
        sizes = text.lower().replace(",", "x").replace("×", "x").split("x") if text else []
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
    model = load_model(options.model, options.dtype, engine)
    loading, feed = time.perf_counter() - start, _feed(model, options)[0]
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
