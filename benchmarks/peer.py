"""One network in one other engine, as a process that engines.py starts. Usage: peer.py FOLDER ENGINE NETWORK DTYPE

It loads the network in each of the engine's likely settings, says so, and waits for a line before it times them:
processes load side by side, and are timed one at a time.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from clock import timed

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtEpDevice

READY = "ready"


def ncnn_calls(folder, name, dtype, x):
    import ncnn

    for winograd in (True, False):
        net = ncnn.Net()
        net.opt.use_vulkan_compute, net.opt.use_winograd_convolution = True, winograd
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = dtype == "float16"
        net.opt.use_bf16_storage = False
        net.load_param(str(folder / f"{name}.ncnn.param"))
        net.load_model(str(folder / f"{name}.ncnn.bin"))
        if not net.opt.use_vulkan_compute:
            raise SystemExit("ncnn found no Vulkan device")

        def call(net=net):
            with net.create_extractor() as extractor:
                extractor.input("in0", ncnn.Mat(x[0]))
                return np.array(extractor.extract("out0")[1])

        yield call


@functools.cache
def _webgpu_device() -> OrtEpDevice:
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as provider

    ort.register_execution_provider_library("webgpu", provider.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider.get_ep_name()]
    if not devices:
        raise SystemExit("the WebGPU provider offers no device")
    return devices[0]


def webgpu_session(path: Path | str, layout: str, **sizes: int) -> InferenceSession:
    """`sizes` fixes the file's free axes."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    for axis, size in sizes.items():
        options.add_free_dimension_override_by_name(axis, size)
    options.add_provider_for_devices([_webgpu_device()], {"preferredLayout": layout, "validationMode": "disabled"})
    session = ort.InferenceSession(str(path), options)
    if "webgpu" not in session.get_providers()[0].lower():
        raise SystemExit(f"onnxruntime fell back to {session.get_providers()[0]}")
    return session


def webgpu_calls(path: Path, feed: dict[str, np.ndarray], **sizes: int) -> Iterator[Callable[[], np.ndarray]]:
    """One for each layout."""
    for layout in ("NHWC", "NCHW"):
        session = webgpu_session(path, layout, **sizes)
        yield lambda session=session: session.run(None, feed)[0]


def main(folder, engine, name, dtype):
    x = np.load(folder / f"{name}.npy")
    if engine == "ncnn":
        calls = list(ncnn_calls(folder, name, dtype, x))
    else:
        calls = list(webgpu_calls(folder / f"{name}.{dtype}.onnx", {"x": x.astype(dtype)}, side=x.shape[-1]))
    for call in calls:
        call()
    print(READY, flush=True)
    sys.stdin.readline()
    times = [timed(call)[0] for call in calls]
    np.savez(folder / f"{engine}.{name}.{dtype}.npz", ms=min(times), y=calls[np.argmin(times)]())


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
