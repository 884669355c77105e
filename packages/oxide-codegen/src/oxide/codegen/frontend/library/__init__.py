"""Python's builtins, its standard library and NumPy, as kernels see them.

Importing this package registers all of their intrinsics.
"""

from oxide.codegen.frontend.library import (  # noqa: F401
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
