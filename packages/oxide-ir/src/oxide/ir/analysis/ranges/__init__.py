"""Range analysis: the bounds of a kernel's integers, and the affine inequalities among them.

Bounds-check elimination, loop versioning and narrowing to 32 bits all rest on it. Read the files in
this order:
- `constraints`: the abstract domain, and a small prover.
- `state`: maps SSA values into that domain, and defines the results.
- `transfer`: the transfer function of each arithmetic operation.
- `interpreter`: walks the control flow.
"""
