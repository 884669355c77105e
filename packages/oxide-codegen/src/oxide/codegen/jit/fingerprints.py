"""Tells, quickly, whether a kernel would make the same of two arguments."""

import struct
from collections.abc import Hashable, Iterable
from types import FunctionType, NoneType
from typing import Any

from oxide.codegen.frontend.guards import MISSING, cell_contents
from oxide.codegen.frontend.numbers.kinds import KINDS
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.structure import ByIdentity, constant_key
from oxide.codegen.jit.arguments import ALWAYS_FIXED, is_fixed_function, take_apart
from oxide.runtime.abi import from_torch
from oxide.runtime.host import try_view

_EXACT = frozenset({NoneType, bool, int, str})
"""Equal values of one of these types cannot be told apart, as 0.0 and -0.0 can."""
_ARRAY = object()
_bits = struct.Struct("d").pack


def fingerprint(value: Any) -> tuple[Hashable, list[Any]]:
    """A key for all that a kernel would get in `value` but its arrays, and those arrays in order.

    Two values have equal keys only if they are built alike, of the same code and constants, and
    of numbers with the same types and bits. So a new closure over other arrays has the same key.
    What a function reaches by name is not in the key.

    Raises:
        TypeError: No kernel can take the value.
    """
    key: list[Any] = []
    arrays: list[Any] = []
    _note((value,), key, arrays, ())
    return tuple(key), arrays


def _note(
    values: Iterable[Any], key: list[Any], arrays: list[Any], within: tuple[int, ...]
) -> None:
    """Goes where `split` does. The key is flat, since hashing a signature takes longer."""
    for value in values:
        cls: Any = type(value)
        if cls in _EXACT:
            key += cls, value
        elif cls is float:
            key += cls, _bits(value)
        elif cls is tuple:
            key += cls, len(value)
            _note(value, key, arrays, within)
        elif cls is FunctionType:
            _note_function(unobserved(value), key, arrays, within)
        elif cls in KINDS:
            key += cls, value.tobytes()
        elif try_view(value) is not None:
            key.append(_ARRAY)
            arrays.append(value)
        elif value is MISSING or isinstance(value := from_torch(value), ALWAYS_FIXED):
            key += cls, constant_key(value)
        elif isinstance(value, int | float):
            key += cls, int(value) if isinstance(value, int) else _bits(float(value))
        elif id(value) in within:
            raise TypeError(f"a {cls.__name__} that contains itself cannot be passed to a kernel")
        else:
            parts = take_apart(value)[2]
            key += cls, tuple(map(constant_key, parts) if cls is dict else parts)
            _note(parts.values(), key, arrays, (*within, id(value)))


def _note_function(
    function: FunctionType, key: list[Any], arrays: list[Any], within: tuple[int, ...]
) -> None:
    if id(function) in within or is_fixed_function(function):
        key.append(ByIdentity(function))
        return
    key += FunctionType, ByIdentity(function.__code__), ByIdentity(function.__globals__)
    cells = map(cell_contents, function.__closure__ or ())
    parts = *cells, function.__defaults__, function.__kwdefaults__
    _note(parts, key, arrays, (*within, id(function)))
