"""Compiles Python functions of Matrices: tracing, the passes that know operators by name, and control flow."""
