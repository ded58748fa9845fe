"""Checks a driver's optional paths as each is first needed, and leaves out those that it gets wrong.

It knows no kernel by name. A kernel with an optional GLSL extension is checked on the operator that first needs it,
which trial.py makes tiny and runs both ways. NaN handling is in every kernel, so it has one probe of its own.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from pumice.engine.lowering.plan import Plan
from pumice.engine.runtime.timing import Runner
from pumice.engine.vulkan import verdicts
from pumice.engine.vulkan.devices import Device

_NAN_PATH = "nan_probe"
_CRASHED: tuple[verdicts.Outcome, str] = "crashed", "the process has twice ended while trying it"

log = logging.getLogger("pumice")
_checking = threading.Lock()


def check(engine: Runner, plan: Plan, open_engine: Callable[[Device], Any]) -> None:
    """Give each of the plan's paths a verdict in `engine.device`, or stop at the first that costs it a feature."""
    features, known = engine.device.features, engine.device.verdicts
    paths = [_NAN_PATH] if plan.dispatches and "nan_preservation" in features else []
    paths = [path for path in (*paths, *plan.optional_paths()) if path not in known]
    if not paths or engine.tuning.forced or not verdicts.is_enabled():
        return
    with _checking:
        for path in paths:
            # Another thread or process may have checked it meanwhile.
            device = engine.device.judged(verdicts.load_verdicts(engine.device.key))
            if path not in device.verdicts and device.features == features:
                device = device.judged([_judge(device, plan, path, open_engine)])
            engine.device = engine.queue.device = device


def _judge(device: Device, plan: Plan, path: str, open_engine: Callable[[Device], Any]) -> verdicts.Verdict:
    from pumice.engine.runtime import trial  # A warm start never needs it.

    started, verdict = time.perf_counter(), verdicts.Verdict("", path, "passed")
    try:
        if case := trial.of_nan(device) if path == _NAN_PATH else trial.of_plan(device, plan, path):
            with verdicts.attempt(device.key, path) as keeps_crashing:
                outcome, detail = _CRASHED if keeps_crashing else case.judge(open_engine)
            verdict = verdicts.Verdict(case.feature, path, outcome, detail)
            level, took = logging.INFO if outcome == "passed" else logging.WARNING, time.perf_counter() - started
            log.log(level, "Pumice checked %s (%s) in %.2f s. %s.", device.name, device.driver, took, verdict)
    except Exception as error:  # Lack of memory, say, is no fault of the path's. The next process tries again.
        log.warning("Pumice could not check %s on %s: %r", path, device.name, error)
        return verdicts.Verdict("", path, "unsure", repr(error))
    verdicts.save_verdict(device.key, verdict)
    return verdict
