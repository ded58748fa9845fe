"""Builds kernels with one vendor's driver, inside the process that scripts/check-vendors starts on that driver.

Arguments: the target's name, the file that describes the work, and spirv-cross's command.
It prints a line of JSON for each kernel. The figures are cached, so a second run builds only what has changed.
"""

import collections
import dataclasses
import hashlib
import json
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pumice as pm
from pumice.engine.lowering.plan import Plan, make_plan
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.shaders import cache
from pumice.shaders.kernel import KernelVariant


def _number(pattern: str, said: str) -> int:
    if not (found := re.findall(pattern, said)):
        raise RuntimeError(f"the driver's statistics have no {pattern!r}")
    return int(found[-1])


def statistics(vendor: str, said: str) -> dict[str, int]:
    """From what the compiler printed: 32-bit registers, spills, and the subgroups that one SIMD or core holds at once.

    An array that is indexed at run time goes to the same scratch memory as a spill, and is as slow, so it counts.
    """
    if vendor == "AMD":
        registers, occupancy = _number(r"\nVGPRs: (\d+)", said), _number(r"Subgroups per SIMD: (\d+)", said)
        spills = _number(r"Spilled VGPRs: (\d+)", said) or int(_number(r"Scratch size: (\d+)", said) > 0)
    elif vendor == "Apple":
        registers, occupancy = math.ceil(_number(r"(\d+) gprs", said) / 2), _number(r"(\d+) threads", said) // 32
        spills = _number(r"(\d+):\d+ spills", said) or int(_number(r"(\d+) scratch", said) > 0)
    else:
        registers, occupancy = 4 * _number(r"(\d+) full", said), _number(r"(\d+) max_waves", said)
        spills = len(re.findall(r"\bstp\.", said))
    return {"registers": registers, "spills": spills, "occupancy": occupancy}


def build(engine: pm.Engine, dispatch: ComputeDispatch) -> dict[str, int]:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        terminal = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            engine.pipelines.get(dispatch)
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
        log.seek(0)
        return statistics(engine.device.vendor, log.read())


def translate(kernel: KernelVariant, spirv_cross: list[str]) -> dict[str, int]:
    command = [*spirv_cross, "--msl", "--msl-version", "30100", "-"]
    done = subprocess.run(command, input=kernel.spirv(), capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    if b"optnone" in done.stdout:
        raise RuntimeError("it calls a function that Metal may not optimize")
    return {}


def dispatches(plan: Plan) -> Iterator[ComputeDispatch]:
    for prepack in plan.prepacks:
        yield from prepack.plan.dispatches
    yield from plan.dispatches


def main(target: str, work: str, *spirv_cross: str) -> None:
    (device,) = pm.devices()
    if target == "metal":  # This stands for MoltenVK on the same chip.
        device = dataclasses.replace(device, quirks=frozenset(["metal"]))
    signatures, names, most = pickle.loads(Path(work).read_bytes())
    cache.store("pipelines", device.key, b"")  # A driver says nothing about a kernel that it finds there.
    engine, kernels = pm.Engine(device), collections.defaultdict(dict)
    for (contract, specs, watches_overflow), program in signatures.items():
        outputs = contract.infer(*specs)
        dtypes = {spec.dtype.name for spec in (*specs, *(outputs if isinstance(outputs, tuple) else [outputs]))}
        if "float64" in device.features or ("float64" not in dtypes and "float64" not in repr(contract)):
            plan = make_plan(engine, contract, specs, watches_overflow=watches_overflow)
            for dispatch in dispatches(plan):
                if re.search(names, dispatch.kernel.name):
                    kernels[dispatch.kernel.name].setdefault(dispatch.kernel, (dispatch, plan, program))
    for name, variants in kernels.items():
        # A sample of them leans to the most work, which gets the largest tiles.
        for dispatch, plan, program in sorted(variants.values(), key=lambda one: -one[1].work)[:most]:
            kernel = dispatch.kernel
            row = {"kernel": name, "program": program, "plan": f"{plan.label} {plan.inputs}"}
            row |= {"variants": [f"{one.family}/{one.chosen}" for one in plan.choices], "defines": dict(kernel.defines)}
            try:
                key = f"{target} {device.key} {kernel.subgroup} {hashlib.sha256(kernel.spirv()).hexdigest()}"
                if (figures := cache.load("vendors", key)) is None:
                    found = translate(kernel, list(spirv_cross)) if target == "metal" else build(engine, dispatch)
                    cache.store("vendors", key, figures := json.dumps(found).encode())
                row |= json.loads(figures)
            except (RuntimeError, MemoryError) as error:
                row["error"] = str(error)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
