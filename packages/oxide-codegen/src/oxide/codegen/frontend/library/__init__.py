"""Registers, on import, the intrinsics for Python's builtins, its standard library and NumPy."""

from oxide.codegen.frontend.library import (  # noqa: F401
    array_methods,
    complex_maths,
    containers,
    elements,
    functions,
    iterators,
    maths,
    printing,
    routines,
    scalars,
    special,
    ufuncs,
)
