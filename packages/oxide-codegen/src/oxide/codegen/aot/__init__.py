"""Compiles kernels and plain functions ahead of time. Start with `building.py`."""
