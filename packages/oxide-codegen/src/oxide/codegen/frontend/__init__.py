"""The partial evaluator: a Python function and its argument types in, Oxide's IR out.

Every expression evaluates to a constant or to a typed run-time value, and every call is inlined.
Generics, closures, generators and compile-time branches all follow from that.
"""
