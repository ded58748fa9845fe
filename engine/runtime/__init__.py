"""Runs things: the Engine's eager launches, and compiled graphs."""
