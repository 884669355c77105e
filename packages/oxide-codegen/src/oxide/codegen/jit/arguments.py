"""What the JIT adds to the runtime's reading of arguments: `ox.spec` and `ox.fingerprint`."""

import dataclasses
import operator
import struct
from collections.abc import Hashable, Iterable, Sequence
from types import FunctionType, NoneType
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from oxide.codegen.frontend.guards import is_trusted
from oxide.codegen.frontend.intrinsics import handler_of
from oxide.codegen.frontend.kinds import STANDARD_KINDS, kind_of_class
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.jit.externs import Extern
from oxide.runtime.abi import VECTOR_BYTES, ArraySpec, as_dtype, from_torch
from oxide.runtime.abi.signature import ByIdentity, constant_key, numba_source
from oxide.runtime.calls.parts import Excerpt, function_parts, take_apart
from oxide.runtime.calls.reader import CallReader
from oxide.runtime.host import try_view
from oxide.runtime.symbolic import Symbolic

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
    shape: tuple[int | range | None, ...] = ()
    """For each axis: its length, the range of its lengths, or `None` for any."""
    is_dense: bool = False
    """The array is expected to have no gaps, and to start at a multiple of 16 bytes."""


def spec(
    dtype: DTypeLike,
    ndim: int | None = None,
    *,
    order: Literal["C", "F"] | None = None,
    shape: Sequence[int | range | None] | None = None,
) -> Spec:
    """Stand for an array of `dtype`, in `Kernel.compile` and `build`.

    Args:
        ndim: The number of axes: by default those of `shape`, or else one.
        order: By default the array may have any layout. With this, its last ("C") or first ("F")
            axis has adjacent elements, and its address and other strides are multiples of 16 bytes.
            Where `shape` gives that axis a length that rules this out, as in `(None, 3)` of f32,
            the strides are expected to leave no gaps instead.
        shape: For each axis, its length, a `range` that holds it, or `None` for any length.

    Raises:
        TypeError: `shape` holds something else.
        ValueError: No array is like that.
    """
    if shape is None:
        count = 1 if ndim is None else operator.index(ndim)
        lengths: tuple[int | range | None, ...] = (None,) * count
    else:
        lengths = _lengths(shape)
        count = len(lengths) if ndim is None else operator.index(ndim)
    if count != len(lengths) or order not in (None, "C", "F"):
        shown = "" if shape is None else f", shape={shape}"
        raise ValueError(f"there is no array with ndim={count}{shown} and order={order!r}")
    element = as_dtype(dtype)
    unit_axis = None if order is None or count == 0 else 0 if order == "F" else count - 1
    row = None if unit_axis is None or count == 1 else lengths[unit_axis]
    has_short_rows = type(row) is int and row * element.itemsize % VECTOR_BYTES != 0
    array = ArraySpec(element, count, unit_axis, order is not None and not has_short_rows)
    return Spec(array, lengths, is_dense=order is not None and shape is not None)


def _lengths(shape: Iterable[Any]) -> tuple[int | range | None, ...]:
    try:
        lengths = [n if n is None or type(n) is range else operator.index(n) for n in shape]
    except TypeError:
        raise TypeError(
            f"a spec's shape is a tuple of integers, ranges and Nones, not {shape!r}"
        ) from None
    for at, length in enumerate(lengths):
        options = range(length, length + 1) if isinstance(length, int) else length
        if options is not None:
            if not options or min(options[0], options[-1]) < 0:
                raise ValueError(f"no array has a length of {length}")
            lengths[at] = options[0] if options[0] == options[-1] else length
    return tuple(lengths)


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
        elif cls is Excerpt:
            key += cls, type(value.whole), tuple(value.fields)
            _flatten(value.fields.values(), key, arrays, within)
        elif cls in STANDARD_KINDS or (isinstance(value, np.generic) and kind_of_class(cls)):
            key += cls, value.tobytes()
        elif try_view(value) is not None:
            key.append(_ARRAY)
            arrays.append(value)
        elif isinstance(value := from_torch(value), CONSTANT_TYPES) or numba_source(value):
            key += cls, constant_key(value)
        elif isinstance(value, Symbolic):
            key += Symbolic, value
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
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        parts = function_parts(function)
        key.append(tuple(parts))
        _flatten(parts.values(), key, arrays, (*within, id(function)))
