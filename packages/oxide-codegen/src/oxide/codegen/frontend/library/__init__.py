"""The standard library as kernels see it: builtins, `math`, `cmath`, `operator`, `itertools`,
NumPy.

Importing this package registers all of its intrinsics.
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
