"""Describing, allocating and copying arrays."""
