"""Traces: record a run, then show, check, replay, compare or view it anywhere. docs/traces.md is the manual."""

from pumice.tracing.api import Trace, selftest
from pumice.tracing.record import trace, trace_from_environment

__all__ = ["Trace", "selftest", "trace"]

trace_from_environment()
