"""Builds or runs kernels with one driver, inside the process that scripts/check-vendors starts on that driver.

Arguments: the target's name, the file that describes the work, and spirv-cross's command.
It prints a line of JSON for each kernel. The figures are cached, so a second run builds only what has changed.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import vendor_work

import pumice as pm
from pumice.engine.lowering.plan import Plan, make_plan
from pumice.engine.runtime import trial
from pumice.engine.traces.checking import Checker
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.shaders import cache
from pumice.shaders.kernel import KernelVariant
from pumice.tracing.selfcheck import run_all_ways

# MoltenVK uses argument buffers by default.
METAL = "--msl --msl-version 30100 --msl-argument-buffers --msl-argument-buffer-tier 1"


class Use(NamedTuple):
    dispatch: ComputeDispatch
    plan: Plan
    program: str
    is_default: bool = True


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
    command = [*spirv_cross, *METAL.split(), "-"]
    done = subprocess.run(command, input=kernel.spirv(), capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    if b"optnone" in done.stdout:
        raise RuntimeError("it calls a function that Metal may not optimize")
    return {}


@functools.cache
def execute(program: str) -> dict[str, int]:
    for checker in run_all_ways(*vendor_work.named_samples()[program], pm.default_engine(), Checker):
        for launch, problem in checker.findings:
            raise RuntimeError(f"{launch.plan.label}: {problem}")
    return {}


def default_kernels(engine: pm.Engine, signatures: dict[tuple[Any, ...], str]) -> dict[str, list[Use]]:
    """The first use of each variant of each kernel, with the most work first, since that gets the largest tiles."""
    uses: dict[KernelVariant, Use] = {}
    for (contract, specs, watches_overflow), program in signatures.items():
        if "float64" in engine.device.features or "float64" not in repr((contract, specs)):
            plan = make_plan(engine, contract, specs, watches_overflow=watches_overflow)
            for one in (*(prepack.plan for prepack in plan.prepacks), plan):
                for dispatch in one.dispatches:
                    uses.setdefault(dispatch.kernel, Use(dispatch, plan, program))
    kernels = collections.defaultdict(list)
    for kernel, use in sorted(uses.items(), key=lambda item: -item[1].plan.work):
        kernels[kernel.optional_path() or kernel.name].append(use)
    return kernels


def other_plans(engine: pm.Engine, uses: Sequence[Use]) -> Iterator[tuple[Plan, str]]:
    """Plans with the kernels that only tuning, the self-check or a CPU driver with few bindings would take."""
    seen = set()
    for _, plan, program, _ in uses:
        for choice in plan.choices:
            for variant in choice.variants:
                if (kind := (choice.family, re.sub(r"\d.*", "", variant))) not in seen:
                    seen.add(kind)
                    yield make_plan(engine, plan.contract, plan.inputs, {choice.key: variant}), program
    yield trial.of_nan(engine.device).optional, "the self-check"
    limits = dataclasses.replace(engine.device.limits, bindings=4)
    with contextlib.closing(pm.Engine(dataclasses.replace(engine.device, kind="cpu", limits=limits))) as modest:
        smallest = {use.plan.label: use for use in sorted(uses, key=lambda use: -use.plan.work)}
        for _, plan, program, _ in smallest.values():
            with contextlib.suppress(ValueError):  # Its operands may need more bindings.
                yield make_plan(modest, plan.contract, plan.inputs), program


def other_kernels(engine: pm.Engine, defaults: dict[str, list[Use]]) -> dict[str, list[Use]]:
    """One variant of each kernel that is nowhere the default. It must build, and may spill."""
    kernels: dict[str, list[Use]] = {}
    for plan, program in other_plans(engine, [use for uses in defaults.values() for use in uses]):
        for dispatch in plan.dispatches:
            if (name := dispatch.kernel.optional_path() or dispatch.kernel.name) not in defaults:
                kernels.setdefault(name, [Use(dispatch, plan, program, is_default=False)])
    return kernels


def figures(target: str, engine: pm.Engine, use: Use, spirv_cross: list[str]) -> dict[str, int]:
    if engine.device.vendor == "Mesa":
        return execute(use.program)
    kernel = use.dispatch.kernel
    compiler = METAL if target == "metal" else target
    key = f"{compiler} {engine.device.key} {kernel.subgroup} {hashlib.sha256(kernel.spirv()).hexdigest()}"
    if (stored := cache.load("vendors", key)) is None:
        found = translate(kernel, spirv_cross) if target == "metal" else build(engine, use.dispatch)
        cache.store("vendors", key, stored := json.dumps(found).encode())
    return json.loads(stored)


def main(target: str, work: str, *spirv_cross: str) -> None:
    signatures, names, most = pickle.loads(Path(work).read_bytes())
    (device,) = pm.devices()
    if target == "metal":  # This stands for MoltenVK on the same chip.
        device = dataclasses.replace(device, quirks=frozenset(["metal"]))
    if device.kind == "cpu":  # It executes, with a GPU's kernels. That is slow, so it gets only some of the samples.
        device = dataclasses.replace(device, kind="discrete", features=device.features | device.emulated)
        signatures = {key: program for key, program in signatures.items() if program in vendor_work.named_samples()}
        most = 1 if most else 8
    cache.store("pipelines", device.key, b"")  # A driver says nothing about a kernel that it finds there.
    with pm.Engine(device) as engine:
        kernels = default_kernels(engine, signatures)
        if engine.device.vendor != "Mesa":
            kernels |= other_kernels(engine, kernels)
        for name, uses in kernels.items():
            for use in uses[:most] if re.search(names, name) else ():
                kernel, plan = use.dispatch.kernel, use.plan
                row = {"kernel": kernel.name, "defines": dict(kernel.defines), "program": use.program}
                row["default"] = use.is_default
                row["plan"] = f"{plan.label} of {', '.join(f'{spec.dtype}{list(spec.shape)}' for spec in plan.inputs)}"
                row["variants"] = list(dict.fromkeys(f"{one.family}/{one.chosen}" for one in plan.choices))
                try:
                    row |= figures(target, engine, use, list(spirv_cross))
                except (RuntimeError, MemoryError) as error:
                    row["error"] = str(error)
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
