"""One ONNX file in one engine, as a process that files.py starts. Usage: file_peer.py decoder|network ENGINE FILE

It loads the file in each of the engine's likely settings and runs it, says so, and waits for a line before it times
them: processes load side by side, and are timed one at a time. The figures are its last line, as JSON.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from pumice.engine.hooks.hook import GraphPart
    from pumice.engine.vulkan.queue import Queue

PAST = "past_key_values."
CONTEXTS, STEPS = (8, 864), 96  # the lengths of the prompts, and the tokens that are timed after each
AT_ONCE = 32  # tokens that the example reads together


def session_tokens(session: InferenceSession, prompt: Iterable[int], device: str | None = None) -> Iterator[int]:
    """As `Generator` in examples/generate.py. With a `device`, the cache stays there."""
    inputs, outputs = {x.name: x for x in session.get_inputs()}, [y.name for y in session.get_outputs()]
    dtypes = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
    cache = {
        name: np.zeros((1, x.shape[1], 0, x.shape[3]), dtypes[x.type]) for name, x in inputs.items() if PAST in name
    }
    tokens, seen = list(prompt), 0
    while True:
        rows = {
            "input_ids": tokens[seen:],
            "attention_mask": [1] * len(tokens),
            "position_ids": range(seen, len(tokens)),
        }
        feed = {name: np.array([row]) for name, row in rows.items() if name in inputs} | cache
        if device is None:
            logits, *present = session.run(outputs, feed)
        else:
            binding = session.io_binding()
            for name, x in feed.items():
                (binding.bind_cpu_input if isinstance(x, np.ndarray) else binding.bind_ortvalue_input)(name, x)
            for name in outputs:
                binding.bind_output(name, "cpu" if name == "logits" else device)
            session.run_with_iobinding(binding)
            logits, *present = binding.get_outputs()
            logits = logits.numpy()
        cache = {name.replace("present.", PAST): x for name, x in zip(outputs[1:], present, strict=True)}
        tokens, seen = [*tokens, int(logits[0, -1].astype(np.float32).argmax())], len(tokens)
        yield tokens[-1]


def sessions(engine: str, path: str, is_decoder: bool) -> list[InferenceSession]:
    import onnxruntime as ort
    from peer import webgpu_session

    ort.set_default_logger_severity(3)
    if engine == "CPU":
        return [ort.InferenceSession(path, providers=["CPUExecutionProvider"])]
    return [webgpu_session(path, layout) for layout in ("NHWC", "NCHW")[: 1 if is_decoder else 2]]


def profile(call: Callable[[], object]) -> dict[str, Any]:
    """The GPU time of one call's dispatches, by operator and kernel."""
    import pumice as pm
    from pumice.engine.hooks.context import observe
    from pumice.engine.hooks.hook import Hook
    from pumice.engine.runtime import timing

    class Launches(Hook, list):
        stepwise = False

        def ran(self, queue: Queue, part: GraphPart) -> None:
            self.extend((launch.plan, launch.addresses) for launch in part.launches)

    with observe(Launches()) as launches:
        call()
    (engine := pm.default_engine()).link([plan for plan, _ in launches])
    seconds, counts = Counter(), Counter()
    for (plan, _), times in zip(launches, timing.time_launches(engine, launches * 3)[-len(launches) :], strict=True):
        for dispatch, one in zip(plan.dispatches, times, strict=True):
            key = f"{dispatch.kernel.name} {plan.label[:60]} {[spec.shape for spec in plan.inputs[:3]]}"
            seconds[key], counts[key] = seconds[key] + one.seconds, counts[key] + 1
    with contextlib.suppress(IndexError, OverflowError):  # The launches ran on whatever the arena held.
        engine.synchronize()
    lines = [f"{1e6 * total:8.1f} µs in {counts[key]} × {key}" for key, total in seconds.most_common(30)]
    return {"dispatches": counts.total(), "GPU ms": 1e3 * seconds.total(), "profile": lines}


def step_ms(steps: Iterator[int], at_once: int) -> float:
    """The mean, since a step that grows the cache counts too. A slow engine takes fewer steps."""
    started, count = time.perf_counter(), 0
    while count < STEPS and time.perf_counter() < started + 0.3:
        count += len(list(itertools.islice(steps, at_once)))
    return 1e3 * (time.perf_counter() - started) / count


def decoder(engine: str, path: str) -> Iterator[dict[str, Any] | None]:
    """Yields once it is ready, and then the figures. Pumice is also timed with a read after every token."""
    if engine == "Pumice":
        import pumice as pm

        example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"))
        way = functools.partial(example["Generator"](pm.load_onnx(path)), count=STEPS + 2 * AT_ONCE, at_once=AT_ONCE)
        ways = {"step ms": [way] * 3, "read ms": [functools.partial(way, at_once=1)] * 2}
    else:
        ways = {"step ms": [functools.partial(session_tokens, *sessions(engine, path, True), device="webgpu")]}
    prompts = [list(range(100, 100 + length)) for length in CONTEXTS]
    runs = {name: [[way(prompt) for way in own] for prompt in prompts] for name, own in ways.items()}
    at_once = AT_ONCE if engine == "Pumice" else 8
    tokens = [list(itertools.islice(steps, at_once)) for run in runs.values() for tries in run for steps in tries]
    yield
    found = {name: [min(step_ms(one, at_once) for one in tries) for tries in run] for name, run in runs.items()}
    found["tokens"] = tokens[0][:8]
    yield found | (profile(runs["read ms"][0][0].__next__) if engine == "Pumice" else {})


def network(engine: str, path: str) -> Iterator[dict[str, Any] | None]:
    from clock import timed

    feed = dict(np.load(Path(path).with_suffix(".npz")))
    if engine.startswith("Pumice"):
        import pumice as pm

        models = [pm.load_onnx(path, engine.partition(" ")[2] or None)]
    else:
        models = sessions(engine, path, False)
    calls = [functools.partial(model.run, None, feed) for model in models]
    for call in calls:
        np.save(f"{path}.{engine}.npy", call()[0])
    yield

    def ms(call: Callable[[], object]) -> float:
        """A call that takes a third of a second, as the CPU's on Kokoro does, is timed only once more."""
        started = time.perf_counter()
        call()
        seconds = time.perf_counter() - started
        return 1e3 * seconds if seconds > 0.3 else timed(call, seconds=0.2 / len(calls))[0]

    found = {"ms": min(map(ms, calls))}
    yield found | (profile(calls[0]) if engine.startswith("Pumice") else {})


if __name__ == "__main__":
    from peer import READY

    work = {"decoder": decoder, "network": network}[sys.argv[1]](*sys.argv[2:])
    next(work)
    print(READY, flush=True)
    sys.stdin.readline()
    print(json.dumps(next(work)), flush=True)
    sys.stdin.readline()  # Closing its device now would disturb the next one's timing.
