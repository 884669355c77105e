"""Splits an argument into what the kernel is compiled for and what is passed at each launch."""

import dataclasses
import functools
import operator
from enum import Enum
from types import (
    BuiltinFunctionType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from oxide.codegen.frontend.guards import MISSING, cell_contents, is_trusted
from oxide.codegen.frontend.intrinsics import handler_of
from oxide.codegen.frontend.numbers.kinds import KINDS
from oxide.codegen.frontend.signature import Compound, Fixed, Node
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.structure import ByIdentity, as_record
from oxide.codegen.frontend.values import Mutable, Partial, Record
from oxide.codegen.jit.externs import Extern
from oxide.runtime.abi import ArraySpec, as_dtype, from_torch
from oxide.runtime.host import as_written, try_view

MAX_LEAVES = 512
_INT_RANGE = range(-(2**63), 2**63)
ALWAYS_FIXED = (
    *(NoneType, type(...), str, bytes, frozenset, type, Enum, np.dtype, np.ufunc),
    *(ModuleType, BuiltinFunctionType, type(functools.cache(len)), type(np.clip)),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller, Extern),
)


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


def split(value: Any, leaves: list[Any], within: tuple[int, ...] = ()) -> Node:
    """The signature of `value`, whose arrays and numbers are appended to `leaves`.

    Raises `TypeError` or `OverflowError` for what no kernel can take.
    """
    cls = type(value)
    if cls in KINDS:
        if cls is int and value not in _INT_RANGE:
            raise OverflowError(f"{value} does not fit a 64-bit int; pass it as `ox.u64(...)`")
        leaves.append(value)
        return cast(Node, cls)
    if cls is np.ndarray and (scalar := as_written(value)) is not value:
        return split(scalar, leaves)
    if (view := try_view(value)) is not None:
        leaves.append(view)
        return view.spec
    if isinstance(value := from_torch(value), ALWAYS_FIXED):
        return Fixed(value)
    if cls is Spec:
        leaves.append(value)
        return value.array  # type: ignore[no-any-return]
    value = unobserved(value)
    if id(value) in within:
        if cls is FunctionType:
            return Fixed(value)
        raise TypeError(f"a {cls.__name__} that contains itself cannot be passed to a kernel")
    if cls is FunctionType and is_fixed_function(value):
        return Fixed(value)
    if isinstance(value, int | float):
        if _overrides_arithmetic(cast(Any, cls)):
            raise TypeError(f"a {cls.__name__} has operators of its own; pass it as a `Const`")
        return split(int(value) if isinstance(value, int) else float(value), leaves)
    form, facts, parts = take_apart(value)
    within = (*within, id(value))
    nodes = tuple(split(part, leaves, within) for part in parts.values())
    if len(leaves) > MAX_LEAVES:
        raise TypeError(f"a kernel takes at most {MAX_LEAVES} numbers and arrays; use an array")
    if facts is dict:
        # 1, 1.0 and True are equal keys, which a kernel can tell apart.
        return Compound(form, facts, tuple(k if type(k) is str else Fixed(k) for k in parts), nodes)
    return Compound(form, facts, tuple(parts), nodes)


def is_fixed_function(function: FunctionType) -> bool:
    """Whether it is one of the language's or a library's own, and so part of the signature."""
    is_library = is_trusted(function.__module__) and not function.__closure__
    return is_library or handler_of(function) is not None


@functools.cache
def _overrides_arithmetic(cls: type) -> bool:
    """Whether a subclass of `int` or `float` would compute differently from its plain value."""
    names = set(vars(int))
    names -= {"__new__", "__repr__", "__format__", "__getnewargs__", "__hash__"}
    return any(isinstance(getattr(cls, name, None), FunctionType) for name in names)


def take_apart(value: Any) -> tuple[Any, Any, dict[Any, Any]]:
    """A `Compound`'s form and facts, and its parts by name."""
    cls: Any = type(value)
    if cls is FunctionType:
        return _function(value)
    if cls is tuple:
        return tuple, None, dict(enumerate(value))
    if cls in (list, dict):
        return Mutable, cls, dict(enumerate(value)) if cls is list else value
    if cls is MethodType:
        return Partial, None, {0: value.__func__, 1: value.__self__}
    if cls is functools.partial:
        return Partial, None, dict(enumerate((value.func, *value.args))) | value.keywords
    if (record := as_record(value)) is not None:
        return Record, record.cls, record.fields
    if (cls.__new__ is not object.__new__ and cls is not SimpleNamespace) or cls in (
        object,
        GeneratorType,
    ):
        raise TypeError(f"a {cls.__name__} cannot be passed to a kernel")
    slots = [
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and name != "__dict__"
    ]
    fields = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return Mutable, cls, fields | getattr(value, "__dict__", {})


def _function(function: FunctionType) -> tuple[Any, Any, dict[Any, Any]]:
    code = function.__code__
    cells = zip(code.co_freevars, map(cell_contents, function.__closure__ or ()), strict=True)
    captured = {name: value for name, value in cells if value is not MISSING}
    defaults = function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    parts = captured | dict(zip(names, defaults, strict=True)) | (function.__kwdefaults__ or {})
    return FunctionType, (ByIdentity(code), ByIdentity(function.__globals__), len(captured)), parts
