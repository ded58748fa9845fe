"""Devices, storage and views, dispatch records and the planner. No operator is known here by name."""
