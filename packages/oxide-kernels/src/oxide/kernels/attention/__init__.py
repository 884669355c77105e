"""Attention's kernels."""
