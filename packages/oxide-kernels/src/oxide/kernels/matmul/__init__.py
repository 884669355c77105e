"""Matrix products on the GEMM core.

`api` applies NumPy's rules, `heuristics` ranks the `variants` by the `cost_model`, and each variant
launches a kernel of `gemm` or `gemv`.
"""
