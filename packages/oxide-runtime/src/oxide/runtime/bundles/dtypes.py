"""Dtypes and classes of number in the manifest."""

from typing import Any

import numpy as np

from oxide.runtime.abi.dtypes import dtype_named
from oxide.runtime.bundles.fields import Field
from oxide.runtime.calls.numbers import NumberType, number_named

MAX_AXES = 64


def write_dtype(dtype: np.dtype[Any]) -> Any:
    """A name, or nested tuples. Raises `TypeError` unless the dtype is made of native numbers."""
    if dtype.subdtype is not None:
        return "subarray", write_dtype(dtype.base), dtype.shape
    if dtype.names is not None:
        layout: Any = dtype.fields
        fields = tuple((n, write_dtype(layout[n][0]), layout[n][1]) for n in dtype.names)
        return "struct", fields, dtype.itemsize, dtype.isalignedstruct
    if not dtype.isnative or dtype_named(dtype.name) is None:
        raise TypeError(f"a bundle cannot hold the dtype {dtype}")
    return dtype.name


def read_dtype(field: Field) -> np.dtype[Any]:
    if isinstance(field.value, str):
        number = read_number_type(field)
        field.require(number.name == number.dtype.name, "must name a dtype")
        return number.dtype
    description: Any
    if field.items(1)[0].choice(("subarray", "struct")) == "subarray":
        _, base, shape = field.row(3)
        description = read_dtype(base), read_shape(shape)
    else:
        _, fields, itemsize, aligned = field.row(4)
        rows = [item.row(3) for item in fields.items()]
        description = {
            "names": [name.text() for name, _, _ in rows],
            "formats": [read_dtype(dtype) for _, dtype, _ in rows],
            "offsets": [offset.integer() for _, _, offset in rows],
            "itemsize": itemsize.integer(1),
            "aligned": aligned.flag(),
        }
    try:
        dtype: np.dtype[Any] = np.dtype(description)
    except (TypeError, ValueError, OverflowError) as error:
        raise field.error(f"is not a dtype: {error}") from None
    return dtype


def read_shape(field: Field) -> tuple[int, ...]:
    return tuple(length.integer() for length in field.items(most=MAX_AXES))


def read_number_type(field: Field, *, real: bool = False) -> NumberType:
    number = number_named(field.text())
    if number is None or (real and number.family == "complex"):
        raise field.error(f"must name a type of {'real ' * real}number")
    return number
