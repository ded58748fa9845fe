"""A captured training step beside eager PyTorch, and the peak device memory of training and of inference."""

import choices
import measure
import numpy as np
import torch

import pumice as pm

CASES = ("unet", 8, 256), ("resnet18", 64, 224), ("vit", 32, 224)
MIB = 2**20


def data(name, batch, side):
    x = measure.noise((2, 3, 64, 64) if measure.is_small() else (batch, 3, side, side))
    return x, x if name == "unet" else np.arange(len(x))


def peak_of(call):
    """What PyTorch's allocator holds for the call alone, once cuDNN's search has given its workspace back."""
    if measure.DEVICE != "cuda":
        return float("nan")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_reserved() / MIB


def theirs(name, x, target, precision, layout):
    measure.use_precision(precision)
    mixed = precision == "float16"
    model = measure.their_network(name, layout=layout).train()
    x = torch.from_numpy(x).to(measure.DEVICE, memory_format=layout)
    target = x if name == "unet" else torch.from_numpy(target).to(measure.DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    scaler = torch.amp.GradScaler(measure.DEVICE, 2.0**10, enabled=mixed)
    loss_of = torch.nn.functional.mse_loss if name == "unet" else torch.nn.functional.cross_entropy

    def step():
        optimizer.zero_grad()
        with torch.autocast(measure.DEVICE, torch.float16, enabled=mixed):
            loss = loss_of(model(x), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    losses = [step().item() for _ in range(3)]
    return measure.timed(step, measure.synchronize)[0], peak_of(step), losses


def our_step(name, dtype):
    model = measure.our_network(name, dtype).train()
    optimizer = pm.optim.Adam(model.parameters(), 1e-4)
    scaler = pm.optim.GradScaler(init_scale=2.0**10, enabled=dtype == "float16")
    loss_of = pm.mse_loss if name == "unet" else pm.cross_entropy

    @pm.capture
    def step(x, target):
        loss = loss_of(model(x).astype("float32"), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def training_row(name, batch, side, dtype):
    x, target = data(name, batch, side)
    eager, their_peak, expected = min(theirs(name, x, target, dtype, layout) for layout in measure.LAYOUTS)
    tf32 = min(theirs(name, x, target, "tf32", layout)[0] for layout in measure.LAYOUTS) if dtype == "float32" else None
    with pm.Engine() as engine:
        measure.forget_tuning()
        step, given = our_step(name, dtype), (pm.matrix(x, dtype), pm.matrix(target))
        error = measure.error([step(*given).item() for _ in range(3)], expected)
        measure.require_close(f"{name} {dtype} losses", error, 2e-2 if dtype == "float16" else 2e-3)
        peak = engine.memory().peak / MIB
        ms, spread = measure.our_time(lambda: step(*given), engine.synchronize)
        return {
            "work": f"train {name} {batch}×{side}²",
            "dtype": dtype,
            "ms": ms,
            "spread": spread,
            "eager ms": eager,
            "TF32 eager ms": tf32,
            "× eager": eager / ms,
            "MiB": peak,
            "PyTorch MiB": their_peak,
            "error": error,
            "_profile": measure.profile(step),
        }


def inference_row(name, batch, dtype):
    x, kind = measure.noise(measure.input_shape(name, batch)), measure.use_precision(dtype)
    with torch.no_grad():
        model, given = measure.their_network(name, kind), torch.from_numpy(x).to(measure.DEVICE, kind)
        model(given)
        their_peak = peak_of(lambda: model(given))
    with pm.Engine() as engine, pm.no_grad():
        pm.capture(measure.our_network(name, dtype))(pm.matrix(x, dtype))
        return {
            "work": f"run {name}, batch {batch}",
            "dtype": dtype,
            "MiB": engine.memory().peak / MIB,
            "PyTorch MiB": their_peak,
        }


def run():
    for dtype in ("float16", "float32"):
        yield from (training_row(*case, dtype) for case in CASES if choices.wanted(f"{case[0]} {dtype}"))
    for name, batch in ("resnet50", 32), ("unet", 1):
        yield from (inference_row(name, batch, dtype) for dtype in ("float32", "float16") if choices.wanted(name))
