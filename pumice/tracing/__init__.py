"""Traces: record a run, then show, check, replay, compare or view it anywhere. docs/traces.md is the manual."""

import os

from pumice.tracing.record import trace

__all__ = ["trace"]

if os.environ.get("PUMICE_TRACE"):
    from pumice.tracing.environment import trace_from_environment

    trace_from_environment()
