"""The parts of scripts/build_native.py, and what the checks of other platforms share."""
