"""Whole networks from a host array to a host array, beside ncnn on Vulkan and ONNX Runtime's WebGPU provider.

Each peer runs in a process of its own (peer.py), on the same driver, with the best of the settings tried there.
"""

import contextlib
import ctypes.util
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import choices
import measure
import ncnn_files
import numpy as np
import peer
import torch

import pumice as pm
from pumice.engine.vulkan import drivers

PACKAGES = {"ncnn": "ncnn", "webgpu": "onnxruntime_ep_webgpu"}
LOAD_SECONDS = 120


def export(folder, name):
    """At a small size, since tracing runs the network on the CPU. The files take any."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    warnings.simplefilter("ignore")
    torch.set_num_threads(3)
    model, x, path = measure.torch_network(name), torch.zeros(1, 3, 32, 32), folder / f"{name}.float32.onnx"
    with torch.no_grad():
        torch.onnx.export(model, x, path, input_names=["x"], dynamic_axes={"x": {2: "side", 3: "side"}}, dynamo=False)
    onnx.save(convert_float_to_float16(onnx.load(path), op_block_list=[]), folder / f"{name}.float16.onnx")
    ncnn_files.write(model, folder / name)


def installed():
    for name, package in PACKAGES.items():
        if importlib.util.find_spec(package):
            yield name
        else:
            print(f"{name} is left out: pip install {package}", file=sys.stderr)


def image(name):
    """On a CPU driver, the two image-to-image networks get a smaller one."""
    side = measure.SIDES[name]
    return measure.noise((1, 3, *[side // 4 if measure.is_small() and side > 224 else side] * 2))


def environment():
    """Without a loader of the system's, the peers are shown the one that Pumice fetched, and its driver."""
    settings = {"ORT_DISABLE_TELEMETRY": 1, "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": int(measure.is_small())}
    if not ctypes.util.find_library("vulkan"):
        folder = drivers.driver_folder() / drivers.DRIVER_PART
        settings["LD_LIBRARY_PATH"] = (folder / drivers.FETCHED_LOADER).parent
        settings["VK_ADD_DRIVER_FILES"] = folder / drivers.DRIVER_MANIFEST
    return os.environ | {name: str(value) for name, value in settings.items()}


def becomes_ready(process: subprocess.Popen[str], deadline: float) -> bool:
    """It is killed if it has not said so by then."""
    patience = threading.Timer(max(deadline - time.perf_counter(), 1), process.kill)
    patience.start()
    loaded = any(line.strip() == peer.READY for line in process.stdout)
    patience.cancel()
    return loaded


def start_peers(folder, name, engines, dtypes, stack):
    """The process of each engine and dtype, once it has loaded the network or failed."""
    np.save(folder / f"{name}.npy", image(name))
    subprocess.run([sys.executable, __file__, folder, name], check=True)
    started = {}
    for key in itertools.product(engines, dtypes):
        with (folder / f"{key[0]}.{name}.{key[1]}.log").open("w") as log:
            command = [sys.executable, peer.__file__, folder, key[0], name, key[1]]
            started[key] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=environment()
            )
        stack.callback(started[key].kill)
    exported = time.perf_counter()
    for (engine, dtype), process in started.items():
        loaded = becomes_ready(process, exported + LOAD_SECONDS)
        print(f"{engine} {'loaded' if loaded else 'did not load'} {name} {dtype}", file=sys.stderr)
    return started


def peer_columns(folder, name, engine, dtype, process, want):
    process.communicate("\n")
    stem = f"{engine}.{name}.{dtype}"
    if not (folder / f"{stem}.npz").exists():
        print(f"{stem} ended with {process.returncode}: {(folder / f'{stem}.log').read_text()[-300:]}", file=sys.stderr)
        return {f"{engine} ms": None, f"{engine} error": None}
    found = np.load(folder / f"{stem}.npz")
    return {f"{engine} ms": float(found["ms"]), f"{engine} error": measure.error(found["y"].reshape(want.shape), want)}


def our_call(name, dtype):
    fast, x = pm.capture(measure.our_network(name, dtype)), image(name).astype(dtype)
    call = pm.no_grad()(lambda: fast(pm.matrix(x)).numpy())
    call()
    return call


def run():
    names, engines = list(filter(choices.wanted, measure.SIDES)), list(installed())
    dtypes = ["float32"] if measure.is_small() else list(measure.ALLOWED)
    measure.forget_tuning()
    measure.use_precision("float32")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack, ThreadPoolExecutor() as workers:
        folder = Path(scratch)
        starting = [workers.submit(start_peers, folder, name, engines, dtypes, stack) for name in names]
        calls = {key: our_call(*key) for key in itertools.product(names, dtypes)}
        for name, processes in zip(names, [one.result() for one in starting], strict=True):
            with torch.no_grad():
                want = measure.their_network(name)(torch.from_numpy(image(name)).to(measure.DEVICE))
            measure.synchronize()
            for dtype in dtypes:
                ms, spread = measure.our_time(calls[name, dtype])
                error = measure.error(calls[name, dtype](), want)
                measure.require_close(f"{name} {dtype}", error, measure.ALLOWED[dtype])
                row = {"network": name, "dtype": dtype, "ms": ms, "spread": spread, "error": error}
                for engine in engines:
                    row |= peer_columns(folder, name, engine, dtype, processes[engine, dtype], want)
                times = [row[f"{engine} ms"] for engine in engines if row[f"{engine} ms"]]
                yield row | {"× best peer": min(times) / ms if times else None}


if __name__ == "__main__":
    export(Path(sys.argv[1]), sys.argv[2])
