"""NumPy's reductions, and `reduce`: monoids and dtypes for the kernels in `collective`."""
