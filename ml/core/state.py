"""Changes to state that a capture could not repeat."""

from pumice.engine.ir.errors import CaptureError
from pumice.ml.core.matrix import current_tracer


def refuse_in_capture(what: str) -> None:
    if current_tracer() is not None:
        raise CaptureError(f"{what} inside pm.capture would happen once, and not on later calls. Do it outside.")
