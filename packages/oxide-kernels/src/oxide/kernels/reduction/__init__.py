"""NumPy's reductions, and `reduce`. This family only chooses monoids and dtypes.

The kernels are `collective/device_reduce.py`, and their planning is `collective/heuristics.py`,
since other families reduce whole arrays too.
"""
