"""Structs and real calls, which the checker needs in order to be written in the kernel language.

A `routine` is compiled once, into the checker's library, and called; other functions are inlined.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Annotated, Any, ClassVar, Concatenate, ParamSpec, TypeVar, cast

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import INT
from oxide.codegen.frontend.numbers.arithmetic import add
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.values import Array, Provenance, Record, Scalar

WORD = 8

Half = Annotated[int, ir.U32]
"""The type of a 32-bit field, which keeps only the low bits of what is assigned."""


@dataclass(frozen=True)
class Struct:
    """A pointer to a C-like struct. A subclass annotates its fields, after its base's.

    A field is an `int`, a `Half`, a pointer to another struct, or an inline array, written
    `Annotated[Words, count]`. `at` is the address, and a null pointer is false.
    """

    at: int

    SIZE: ClassVar[int] = 0

    def __bool__(self) -> bool:
        return self.at != 0

    def __init_subclass__(cls) -> None:
        hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
        for name in [name for name in hints if not hasattr(cls, name) and name != "at"]:
            field, size = _field(cls.SIZE, *(typing.get_args(hints[name]) or (hints[name],)))
            setattr(cls, name, field)
            cls.SIZE += size
        assert cls.SIZE % WORD == 0, f"the halves of {cls.__name__} must come in pairs"


def _field(offset: int, cls: type, detail: Any = ir.I64) -> tuple[property, int]:
    def place(cx: Context, owner: Any) -> Any:
        return add(cx, to_word(cx, owner), offset)

    if isinstance(detail, int):
        return _property(lambda cx, owner: from_word(cls, place(cx, owner))), detail * WORD
    return _property(
        lambda cx, owner: from_word(cls, _load(cx, place(cx, owner), detail)),
        lambda cx, owner, value: _store(cx, place(cx, owner), detail, to_word(cx, value)),
    ), detail.size


def _property(*handlers: Callable[..., Any]) -> property:
    return property(*map(primitive, handlers))  # type: ignore[arg-type]


def from_word(cls: type, word: Any) -> Any:
    """Interpret a 64-bit word as a value of `cls`, which is `int` or a struct."""
    return Record(cls, {"at": word}) if issubclass(cls, Struct) else word


def to_word(cx: Context, value: Any) -> Any:
    """The inverse of `from_word`."""
    return cx.attribute(value, "at") if isinstance(value, Record | Struct) else value


def _pointer(cx: Context, address: Any) -> ir.Value:
    return cx.value("target.host_pointer", [to_ir(cx, address, INT)], ir.GENERIC)


def _load(cx: Context, address: Any, type: ir.Type) -> Scalar:
    value = cx.value("load", [_pointer(cx, address)], type, align=type.size)
    return Scalar(value if type is ir.I64 else cx.value("cast", [value], ir.I64), weak=True)


def _store(cx: Context, address: Any, type: ir.Type, number: Any) -> None:
    value = to_ir(cx, number, INT)
    value = value if type is ir.I64 else cx.value("cast", [value], type)
    cx.emit("store", [_pointer(cx, address), value], align=type.size)


@primitive
def _peek(cx: Context, address: Any) -> Any:
    return _load(cx, address, ir.I64)


@primitive
def _poke(cx: Context, address: Any, number: Any) -> None:
    _store(cx, address, ir.I64, number)


class Words(Struct):
    """An array of `int`s."""

    def __getitem__(self, position: int) -> int:
        return _peek(self.at + WORD * position)  # type: ignore[no-any-return]

    def __setitem__(self, position: int, number: int) -> None:
        _poke(self.at + WORD * position, number)


@primitive
def record_at(cx: Context, address: Any, dtype: np.dtype[Any]) -> Any:
    """A 0-d view of the record at `address`, which has one of the ABI's structured dtypes."""
    provenance = Provenance("the host's memory", "mut", -1)
    view = Array(Scalar(_pointer(cx, address)), dtype, (), (), provenance, WORD)
    return arrays.load(cx, view)


P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

ROUTINES: dict[str, FunctionType] = {}
"""The source of each routine, by its symbol."""


def symbol(function: Callable[..., Any]) -> str:
    return f"oxide.checker.{function.__module__.rpartition('.')[2]}.{function.__name__}"


def routine(function: F) -> F:
    """Compile `function` as a real, possibly recursive, function of `int`s and structs."""
    ROUTINES[symbol(function)] = cast(FunctionType, function)

    @functools.wraps(function)
    def call(cx: Context, *arguments: Any) -> Any:
        return _call(cx, function, arguments, from_kernel=False)

    return cast(F, primitive(call))


def hook(function: Callable[Concatenate[Any, int, P], Any]) -> Callable[P, Any]:
    """Make a routine that kernels call. The call compiles to nothing unless they are being checked.

    `function` first receives the calling `Thread` and the site number, which the caller does not
    pass. An array argument arrives as its address.
    """
    ROUTINES[symbol(function)] = cast(FunctionType, function)

    @functools.wraps(function)
    def call(cx: Context, *arguments: Any) -> Any:
        return _call(cx, function, arguments, from_kernel=True) if cx.target.is_checked else 0

    return cast(Callable[P, Any], primitive(call))


def _call(
    cx: Context, function: Callable[..., Any], arguments: Sequence[Any], from_kernel: bool
) -> Any:
    signature = inspect.signature(function)
    assert len(arguments) + 2 * from_kernel == len(signature.parameters), function.__name__
    operands = [
        value.pointer.value if isinstance(value, Array) else _word(cx, value) for value in arguments
    ]
    word = cx.value(
        "target.call", operands, ir.I64, routine=symbol(function), from_kernel=from_kernel
    )
    gives = signature.return_annotation
    return gives and from_word(gives, Scalar(word, weak=True))


def _word(cx: Context, value: Any) -> ir.Value:
    return to_ir(cx, int(value) if isinstance(value, int) else to_word(cx, value), INT)


@primitive
def run_routine(cx: Context, function: FunctionType, words: tuple[Any, ...]) -> None:
    """Inline a routine's source into its function, whose arguments and result are words."""
    classes = [p.annotation for p in inspect.signature(function).parameters.values()]
    result = cx.call(function, *map(from_word, classes, words))
    if result is not None:
        cx.emit("target.result", [_word(cx, result)])
