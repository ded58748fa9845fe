"""Turns one operator into ComputeDispatches for one device."""
