"""What the JIT adds to the runtime's reading of arguments: `ox.spec` and `ox.fingerprint`."""

import dataclasses
import operator
import struct
from collections.abc import Hashable, Iterable
from types import FunctionType, NoneType
from typing import Any, Literal

from numpy.typing import DTypeLike

from oxide.codegen.frontend.guards import MISSING, cell_contents, is_trusted
from oxide.codegen.frontend.intrinsics import handler_of
from oxide.codegen.frontend.kinds import KINDS
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.jit.externs import Extern
from oxide.runtime.abi import ArraySpec, as_dtype, from_torch
from oxide.runtime.abi.signature import ByIdentity, constant_key
from oxide.runtime.calls.reader import CallReader, take_apart
from oxide.runtime.host import try_view

CONSTANT_TYPES = (*CallReader.constant_types, Extern)

_EXACT = frozenset({NoneType, bool, int, str})
"""Equal values of one of these types cannot be told apart, as 0.0 and -0.0 can."""
_ARRAY = object()
_bits = struct.Struct("d").pack


@dataclasses.dataclass(frozen=True)
class Spec:
    """Stands for an argument where a kernel is compiled without being launched. See `spec`."""

    array: ArraySpec | None
    """`None` for a number."""


def spec(dtype: DTypeLike, ndim: int = 1, *, order: Literal["C", "F"] | None = None) -> Spec:
    """Stand for an array of `dtype` with `ndim` axes, in `Kernel.compile` and `build`.

    By default the array may have any layout. With `order`, its last ("C") or first ("F") axis
    has adjacent elements, and its address and other strides are multiples of 16 bytes.
    Raises `ValueError` for a negative `ndim` or another `order`.
    """
    if operator.index(ndim) < 0 or order not in (None, "C", "F"):
        raise ValueError(f"there is no array with ndim={ndim} and order={order!r}")
    unit_axis = None if order is None or ndim == 0 else 0 if order == "F" else ndim - 1
    return Spec(ArraySpec(as_dtype(dtype), ndim, unit_axis, aligned=order is not None))


def is_fixed_function(function: FunctionType) -> bool:
    """Whether it is an intrinsic or a trusted library's function, which is keyed by identity."""
    is_library = is_trusted(function.__module__) and not function.__closure__
    return is_library or handler_of(function) is not None


def fingerprint(value: Any) -> tuple[Hashable, list[Any]]:
    """A key for everything in `value` except its arrays, and a list of those arrays.

    Two values have equal keys only if they have the same structure, code and constants, and numbers
    of the same types and bits. So a new closure over other arrays has the same key. What a function
    reaches by name is not in the key. Raises `TypeError` if no kernel can take the value.
    """
    key: list[Any] = []
    arrays: list[Any] = []
    _flatten((value,), key, arrays, ())
    return tuple(key), arrays


def _flatten(
    values: Iterable[Any], key: list[Any], arrays: list[Any], within: tuple[int, ...]
) -> None:
    """Visits what `CallReader.split` does, but makes a flat key, which is quicker to hash."""
    for value in values:
        cls: Any = type(value)
        if cls in _EXACT:
            key += cls, value
        elif cls is float:
            key += cls, _bits(value)
        elif cls is tuple:
            key += cls, len(value)
            _flatten(value, key, arrays, within)
        elif cls is FunctionType:
            _flatten_function(unobserved(value), key, arrays, within)
        elif cls in KINDS:
            key += cls, value.tobytes()
        elif try_view(value) is not None:
            key.append(_ARRAY)
            arrays.append(value)
        elif value is MISSING or isinstance(value := from_torch(value), CONSTANT_TYPES):
            key += cls, constant_key(value)
        elif isinstance(value, int | float):
            key += cls, int(value) if isinstance(value, int) else _bits(float(value))
        elif id(value) in within:
            raise TypeError(f"a {cls.__name__} that contains itself cannot be passed to a kernel")
        else:
            parts = take_apart(value)[2]
            key += cls, tuple(map(constant_key, parts) if cls is dict else parts)
            _flatten(parts.values(), key, arrays, (*within, id(value)))


def _flatten_function(
    function: FunctionType, key: list[Any], arrays: list[Any], within: tuple[int, ...]
) -> None:
    if id(function) in within or is_fixed_function(function):
        key.append(ByIdentity(function))
        return
    key += FunctionType, ByIdentity(function.__code__), ByIdentity(function.__globals__)
    cells = map(cell_contents, function.__closure__ or ())
    parts = *cells, function.__defaults__, function.__kwdefaults__
    _flatten(parts, key, arrays, (*within, id(function)))
