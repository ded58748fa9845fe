"""Traces: record a run, then show, check, replay, compare or view it anywhere. docs/traces.md is the manual."""
