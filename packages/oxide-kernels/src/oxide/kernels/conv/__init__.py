"""Convolutions: `dispatch` applies PyTorch's `rules`, `choice` ranks the `methods`, and those
launch the kernels in `hopper`, `gathered` and `tiled`, or for `pointwise` ones a matmul.

Below `dispatch` the axes are (image, row, column, channel), whatever their order in memory. The
weights' are (filter, row, column, channel), and each of their pixels is a *tap*.
"""
