"""Convolution, as an implicit GEMM or directly.

`api` applies PyTorch's rules, and `heuristics` ranks the variants. Those of `variants` and `bf16x3`
launch a kernel of `gemm` with components from `implicit_gemm`, `sm90` or `simt`, or else the kernel
of `direct`. `packing` has the copies that some need.

Below `api` the axes are NHWC, whatever their order in memory. The weights' axes are (filter, row,
column, channel), and each position in a filter is a *tap*.
"""
