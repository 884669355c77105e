"""The CPU device, which runs native images of the same kernels."""
