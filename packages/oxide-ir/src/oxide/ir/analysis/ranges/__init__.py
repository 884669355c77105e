"""Range analysis: the bounds of a kernel's integers, and the affine inequalities among them.

Bounds-check elimination, loop versioning and narrowing to 32 bits all rest on it. Read
`constraints` (the abstract domain), then `state`, `transfer` and `interpreter`.
"""
