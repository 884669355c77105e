"""Matrix products on the GEMM core.

`api` applies NumPy's rules and states the `problem`. A module for each kernel lists its variants
with their estimated times, and launches them. `heuristics` ranks them all.
"""
