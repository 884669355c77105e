"""Calls of functions that Numba has decorated, which are inlined from their Python source.

Numba is never imported: its objects are known by the names of their classes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import elementwise
from oxide.codegen.frontend.data.small_arrays import is_array_like
from oxide.codegen.frontend.flow.unions import split_types, split_unions
from oxide.codegen.frontend.inlining import bind, closure_of
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.structure import is_complex, python_type
from oxide.codegen.frontend.suggestions import suggest
from oxide.runtime.abi.dtypes import dtype_named
from oxide.runtime.abi.signature import numba_source

Types = tuple[str | None, ...]
"""NumPy's name for each parameter's type, then for the result's. `None` if it is no number."""

_NUMBER_TYPES = ("Boolean", "Integer", "Float", "Complex")
_BUILTINS: dict[str, Any] = {"prange": range, "literal_unroll": tuple}


def in_kernel(cx: Context, value: Any, name: str) -> Any:
    """What one of Numba's objects means, where a kernel reaches it as `name`."""
    if dtype := dtype_named(_number_name(value) or ""):
        return dtype.type
    if numba_source(value) is None and getattr(value, "__name__", "") not in _BUILTINS:
        hint = suggest(name, ()) or "the manual's page on moving from Numba has Oxide's spelling"
        raise cx.error(f"Numba's `{name}` has no meaning in a kernel", hint)
    return value


def call_numba(cx: Context, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call one of Numba's objects. Returns `NotImplemented` unless it has a meaning in a kernel."""
    if (source := numba_source(function)) is None:
        builtin = _BUILTINS.get(getattr(function, "__name__", ""))
        return NotImplemented if builtin is None else cx.call(builtin, *args, **kwargs)
    if _types_its_locals(function):
        raise cx.error(
            f"`{source.__name__}` is decorated with `locals=`, which a kernel would ignore",
            "convert each such variable where it is assigned, as in `x = np.float32(...)`",
        )
    if type(function).__name__ == "DUFunc" and any(map(is_array_like, args)):
        return elementwise.apply(cx, partial(cx.call, function, **kwargs), args)
    signatures = _signatures(function)
    if not signatures:
        return cx.call(source, *args, **kwargs)
    closure = closure_of(cx, source)
    bound = bind(cx, closure, args, kwargs)
    given = [bound[name] for name in closure.definition.positional]

    def typed(*values: Any) -> Any:
        *parameters, result = closest_signature(signatures, values)
        converted = map(partial(_converted, cx), parameters, values)
        return _converted(cx, result, cx.call(source, *converted))

    return split_unions(cx, given, partial(split_types, cx, typed))


def facts_of(value: Any) -> tuple[Any, ...] | None:
    """All that this module reads of a decorated function or a number type, for its key."""
    if (source := numba_source(value)) is not None:
        return source, _types_its_locals(value), _signatures(value)
    return (name,) if (name := _number_name(value)) else None


def _number_name(numba_type: Any) -> str | None:
    return str(numba_type) if type(numba_type).__name__ in _NUMBER_TYPES else None


def _types_its_locals(function: Any) -> bool:
    return bool(getattr(function, "locals", None))


def _signatures(function: Any) -> tuple[Types, ...]:
    """The signatures that the decorator was given. Numba converts numbers to one of them."""
    if type(function).__name__ == "DUFunc":
        loops = [loop.replace("->", "") for loop in function.types] if function._frozen else []
        return tuple(tuple(np.dtype(code).name for code in loop) for loop in loops)
    declared = () if function._can_compile else function.nopython_signatures
    return tuple((*map(_name, one.args), _number_name(one.return_type)) for one in declared)


def _name(numba_type: Any) -> str | None:
    """The name of a number's type, or of an array's dtype followed by `[]`."""
    element = _number_name(getattr(numba_type, "dtype", None))
    return f"{element}[]" if element else _number_name(numba_type)


def _is_number(value: Any) -> bool:
    return kind_of(value) is not None or is_complex(value)


def closest_signature(signatures: Sequence[Types], values: Sequence[Any]) -> Types:
    return min(signatures, key=partial(_distance, values))


def _distance(values: Sequence[Any], types: Types) -> tuple[int, int, int]:
    """How many arguments do not suit a signature, convert unsafely, and convert at all."""
    unsuited = unsafe = inexact = 0
    for value, name in zip(values, types, strict=False):
        if not _is_number(value):
            unsuited += name is not None and name != f"{getattr(value, 'dtype', '')}[]"
        elif (wanted := dtype_named(name or "")) is None:
            unsuited += 1
        else:
            unsafe += not np.can_cast(python_type(value), wanted)
            inexact += np.dtype(python_type(value)) != wanted
    return unsuited, unsafe, inexact


def _converted(cx: Context, name: str | None, value: Any) -> Any:
    def one(option: Any) -> Any:
        dtype = dtype_named(name or "")
        return cx.call(dtype.type, option) if dtype and _is_number(option) else option

    return split_unions(cx, [value], one)
