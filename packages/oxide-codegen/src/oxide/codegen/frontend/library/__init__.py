"""The built-in functions, `math`, `operator` and NumPy, as a kernel sees them.

Importing this package registers them all.
"""

from oxide.codegen.frontend.library import (
    array_methods,
    complex_maths,
    containers,
    functions,
    iterators,
    maths,
    printing,
    scalars,
    ufuncs,
)

__all__ = [
    "array_methods",
    "complex_maths",
    "containers",
    "functions",
    "iterators",
    "maths",
    "printing",
    "scalars",
    "ufuncs",
]
