"""The language's number rules: Python's for `int` and `float`, NumPy 2's for the rest."""
