"""Compound array elements: frozen dataclasses, named tuples, complex numbers and times.

A class is laid out as a C struct, in a structured dtype. The class itself is stored in the titles
of the fields, so that two classes with the same layout have different dtypes.
"""

import dataclasses
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.guards import is_settled, reader
from oxide.codegen.frontend.kinds import COMPLEX_TYPES, kind_of, kind_of_class, type_of_dtype
from oxide.codegen.frontend.structure import as_record, describe, is_complex
from oxide.codegen.frontend.values import Array, Record, Scalar, Union
from oxide.runtime.abi.signature import is_frozen_dataclass, is_named_tuple

_PARTS = ("real", "imag")
_FIELD_TYPES = "a field is a number type such as `ox.f32`, a frozen dataclass or a tuple of those"


class _Title(NamedTuple):
    owner: type
    weak: bool
    """The field is a Python `int`, `float`, `bool` or `complex`."""

    def __repr__(self) -> str:
        return self.owner.__name__


def is_record_class(value: Any) -> bool:
    return isinstance(value, type) and (is_frozen_dataclass(value) or is_named_tuple(value))


def dtype_for(cx: Context, cls: Any, within: tuple[Any, ...] = ()) -> np.dtype[Any]:
    """The dtype of an array of instances of a frozen dataclass, a named tuple or `tuple[...]`."""
    members = _members(cx, cls)
    if not members or cls in within:
        problem = "contains itself" if members else "has no fields"
        raise cx.error(f"an array cannot hold {cls.__name__}, which {problem}")
    formats = []
    for name, annotation in members.items():
        if is_record_class(annotation) or typing.get_origin(annotation) is tuple:
            formats.append(dtype_for(cx, annotation, (*within, cls)))
        elif kind_of_class(annotation) or any(annotation is cls for cls in COMPLEX_TYPES.values()):
            formats.append(np.dtype(annotation))
        else:
            problem = f"field `{name}` of {cls.__name__} is annotated {annotation!r}"
            raise cx.error(f"{problem}, which an array cannot hold", _FIELD_TYPES)
    owner = typing.get_origin(cls) or cls
    titles = [_Title(owner, kind in (bool, int, float, complex)) for kind in members.values()]
    return np.dtype({"names": list(members), "formats": formats, "titles": titles}, align=True)


@reader
def type_hints(cls: type) -> tuple[tuple[str, Any], ...]:
    return tuple(typing.get_type_hints(cls).items())


def _members(cx: Context, cls: Any) -> dict[str, Any]:
    if typing.get_origin(cls) is tuple:
        return {str(at): member for at, member in enumerate(typing.get_args(cls))}
    try:
        annotations = dict(cx.guards.note(type_hints, cls))
    except Exception as error:
        raise cx.error(f"the annotations of {cls.__name__} cannot be read: {error}") from None
    names = cls._fields if is_named_tuple(cls) else [f.name for f in dataclasses.fields(cls)]
    # A reloader gives a class new annotations.
    for base in (base for base in cls.__mro__ if not is_settled(base)):
        if own := cx.guards.attribute(base, "__annotations__"):
            cx.guards.contents(own)
    return {name: annotations.get(name, Any) for name in names}


def _fields(dtype: np.dtype[Any]) -> dict[str, Any]:
    """The dtype, the offset and any title of each field."""
    fields: Any = dtype.fields
    return {name: fields[name] for name in dtype.names or ()}


def class_of(dtype: np.dtype[Any]) -> type | None:
    """The class that `dtype_for` made `dtype` from, if it did."""
    title = next((field[-1] for field in _fields(dtype).values()), None)
    return title.owner if isinstance(title, _Title) else None


def names_field(cx: Context, owner: Any, name: str) -> bool:
    """Whether `owner.name` means a field of a structured array or element, as in a `recarray`."""
    if not isinstance(owner, Array) or name not in (owner.dtype.names or ()):
        return False
    if owner.shape:
        return not hasattr(np.ndarray, name)
    if hasattr(np.void, name) and not cx.frame.function.definition.is_own:
        raise cx.error(
            f"`.{name}` of this record could be its field, or NumPy's attribute of that name",
            f"for the field, write `[{name!r}]`",
        )
    return not hasattr(np.void, name)


def is_compound(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "cmM" or class_of(dtype) is not None


def layout(dtype: np.dtype[Any]) -> list[tuple[int, np.dtype[Any]]]:
    """The offset and the dtype of each real number in an element."""
    if dtype.kind == "c":
        half = np.dtype(f"f{dtype.itemsize // 2}")
        return [(0, half), (half.itemsize, half)]
    if class_of(dtype) is None:
        return [(0, np.dtype(np.int64) if dtype.kind in "mM" else dtype)]
    return [
        (start + offset, number)
        for field, start, _ in _fields(dtype).values()
        for offset, number in layout(field)
    ]


def is_homogeneous(dtype: np.dtype[Any]) -> bool:
    """Whether an element is real numbers of one type."""
    dtypes = {number for _, number in layout(dtype)}
    return len(dtypes) == 1 and type_of_dtype(dtypes.pop()) is not None


def assemble(dtype: np.dtype[Any], numbers: Iterator[Scalar], weak: bool = False) -> Any:
    """Build an element from the next values of `numbers`. As in a copy, no `__init__` runs."""
    if dtype.kind == "c":
        return Record(complex, {part: Scalar(next(numbers).value, weak) for part in _PARTS})
    if dtype.kind in "mM":
        return Record(dtype.type, {str(dtype): Scalar(next(numbers).value)})
    cls = class_of(dtype)
    if cls is None:
        return Scalar(next(numbers).value, weak)
    fields = {
        name: assemble(field, numbers, title.weak)
        for name, (field, _, title) in _fields(dtype).items()
    }
    return tuple(fields.values()) if cls is tuple else Record(cls, fields)


def filled(dtype: np.dtype[Any], number: int) -> Any:
    """The element whose every field is `number`."""
    cls = class_of(dtype)
    if cls is None:
        return number
    fields = {name: filled(field, number) for name, (field, _, _) in _fields(dtype).items()}
    return tuple(fields.values()) if cls is tuple else Record(cls, fields)


def disassemble(cx: Context, dtype: np.dtype[Any], value: Any) -> list[Any]:
    """Flatten `value` into one number for each entry of `layout(dtype)`."""
    if isinstance(value, Union) and is_compound(dtype):
        return list(split_union(cx, value, lambda option: tuple(disassemble(cx, dtype, option))))
    if dtype.kind == "c":
        if not (is_complex(value) or kind_of(value)):
            raise cx.python_error(TypeError, f"cannot store {describe(value)} in place of {dtype}")
        return [cx.attribute(value, part) for part in _PARTS]
    if dtype.kind in "mM":
        from oxide.codegen.frontend.data.times import stored_ticks

        return [stored_ticks(cx, value, dtype)]
    cls, fields = class_of(dtype), _fields(dtype)
    if cls is None:
        return [value]
    record = as_record(value)
    if cls is tuple and type(value) is tuple and len(value) == len(fields):
        record = Record(tuple, dict(zip(fields, value, strict=True)))
    if record is None or record.cls is not cls:
        wanted = f"a tuple of {len(fields)}" if cls is tuple else cls.__name__
        raise cx.python_error(TypeError, f"cannot store {describe(value)} in place of {wanted}")
    for name in sorted(record.fields.keys() ^ fields.keys()):
        raise cx.error(
            f"an array of {cls.__name__} holds just its fields, and `{name}` is"
            f" {'not set' if name in fields else 'not one'}"
        )
    return [
        number
        for name, (field, _, _) in fields.items()
        for number in disassemble(cx, field, record.fields[name])
    ]
