"""Convolution as an implicit GEMM.

`api` applies PyTorch's rules, `heuristics` ranks the `variants`, and each variant launches a kernel
of `gemm` with a loader from `implicit_gemm`.

Below `api` the axes are NHWC, whatever their order in memory. The weights' axes are (filter, row,
column, channel), and each position in a filter is a *tap*.
"""
