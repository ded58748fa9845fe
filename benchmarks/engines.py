"""Whole networks from a host array to a host array, beside ncnn on Vulkan and ONNX Runtime's WebGPU provider.

Each peer runs in a process of its own, on the same driver, with the best of the settings tried here.
"""

import concurrent.futures
import importlib.util
import itertools
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import choices
import measure
import numpy as np
import torch

import pumice as pm

DTYPES = "float32", "float16"
PACKAGES = {"ncnn": ("ncnn", "pnnx"), "webgpu": ("onnxruntime_ep_webgpu",)}


def export(folder, name, side):
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    warnings.simplefilter("ignore")
    torch.set_num_threads(3)
    model, x = measure.torch_network(name), torch.from_numpy(measure.noise((1, 3, int(side), int(side))))
    with torch.no_grad():
        np.savez(folder / f"{name}.npz", x=x.numpy(), y=model(x).numpy())
        small = x[..., :64, :64]
        torch.jit.trace(model, small, check_trace=False).save(folder / f"{name}.pt")
        torch.onnx.export(model, x, folder / f"{name}.float32.onnx", input_names=["x"], dynamo=False)
    halved = convert_float_to_float16(onnx.load(folder / f"{name}.float32.onnx"), op_block_list=[])
    onnx.save(halved, folder / f"{name}.float16.onnx")
    if spec := importlib.util.find_spec("pnnx"):
        shape = str(list(small.shape)).replace(" ", "")
        subprocess.run(
            [Path(spec.origin).with_name("pnnx"), f"{name}.pt", f"inputshape={shape}", "fp16=0"],
            cwd=folder,
            capture_output=True,
        )


def ncnn_runs(folder, name, dtype, x):
    import ncnn

    for winograd in (True, False):
        net = ncnn.Net()
        net.opt.use_vulkan_compute, net.opt.use_winograd_convolution = True, winograd
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = dtype == "float16"
        net.opt.use_bf16_storage = False
        net.load_param(str(folder / f"{name}.ncnn.param"))
        net.load_model(str(folder / f"{name}.ncnn.bin"))

        def call(net=net):
            with net.create_extractor() as extractor:
                extractor.input("in0", ncnn.Mat(x[0]))
                return np.array(extractor.extract("out0")[1])

        yield call
        net.clear()


def webgpu_runs(folder, name, dtype, x):
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as provider

    def devices():
        return [device for device in ort.get_ep_devices() if device.ep_name == provider.get_ep_name()]

    if not devices():
        ort.register_execution_provider_library("webgpu", provider.get_library_path())
    options, given = ort.SessionOptions(), x.astype(dtype)
    options.add_provider_for_devices(devices()[:1], {})
    session = ort.InferenceSession(str(folder / f"{name}.{dtype}.onnx"), options)
    yield lambda: session.run(None, {"x": given})[0]


def time_peer(folder, peer, *names):
    """Prints a line for each result at once, so that a crash loses only the rest."""
    for name, dtype in itertools.product(names, DTYPES):
        sample = dict(np.load(folder / f"{name}.npz"))
        results = [
            (measure.timed(call)[0], measure.error(call().reshape(sample["y"].shape), sample["y"]))
            for call in {"ncnn": ncnn_runs, "webgpu": webgpu_runs}[peer](folder, name, dtype, sample["x"])
        ]
        print(json.dumps([name, dtype, *min(results)]), flush=True)


def in_process(*arguments):
    done = subprocess.run([sys.executable, __file__, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        print(f"{arguments[0]} {arguments[2]} ended with {done.returncode}: {done.stderr[-300:]}", file=sys.stderr)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('["')]


def run():
    names = list(filter(choices.wanted, measure.SIDES))
    measure.forget_tuning()
    engine, rows = pm.default_engine(), {}
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor() as workers:
        list(workers.map(lambda name: in_process("export", scratch, name, measure.input_shape(name)[-1]), names))
        for name, dtype in itertools.product(names, DTYPES):
            sample = np.load(Path(scratch) / f"{name}.npz")
            fast, x = pm.capture(measure.our_network(name, dtype)), sample["x"].astype(dtype)
            call = pm.no_grad()(lambda fast=fast, x=x: fast(pm.matrix(x)).numpy())
            ms, spread = measure.our_time(call)
            rows[name, dtype] = {
                "network": name,
                "dtype": dtype,
                "ms": ms,
                "spread": spread,
                "error": measure.error(call(), sample["y"]),
            }
            measure.require_close(f"{name} {dtype}", rows[name, dtype]["error"], 1e-3 if dtype == "float32" else 0.2)
        engine.synchronize()
        for peer, packages in PACKAGES.items():
            if not all(map(importlib.util.find_spec, packages)):
                print(f"{peer} is left out: pip install {' '.join(packages)}", file=sys.stderr)
                continue
            for name, dtype, ms, error in in_process("time_peer", scratch, peer, *names):
                rows[name, dtype] |= {f"{peer} ms": ms, f"{peer} error": error}
    for row in rows.values():
        peers = [row[f"{peer} ms"] for peer in PACKAGES if f"{peer} ms" in row]
        row["× best peer"] = min(peers) / row["ms"] if peers else None
    return list(rows.values())


if __name__ == "__main__":
    {"export": export, "time_peer": time_peer}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
