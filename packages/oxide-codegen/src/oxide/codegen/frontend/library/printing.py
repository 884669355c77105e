"""`print`, `str.join` and `str.format`. A thread prints to a `PrintLog`, which the host formats."""

import string
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences, text
from oxide.codegen.frontend.faults import literal
from oxide.codegen.frontend.flow.unions import split_types, split_union
from oxide.codegen.frontend.intrinsics import handles, method
from oxide.codegen.frontend.kinds import INT, UINT, integer_type, kind_of, number_kind
from oxide.codegen.frontend.numbers.conversion import reinterpret, to_ir
from oxide.codegen.frontend.numbers.mixed import is_mixed
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.values import Record, Scalar, Text, Union, is_constant
from oxide.runtime.abi import PrintFormat


@handles(print)
def _print(
    cx: Context, *values: Any, sep: Any = " ", end: Any = "\n", file: Any = None, flush: Any = False
) -> None:
    if file is not None and file is not sys.stdout and file is not sys.stderr:
        raise cx.error("a kernel can print only to `sys.stdout` or `sys.stderr`")
    sep, end = " " if sep is None else sep, "\n" if end is None else end
    if not isinstance(sep, str) or not isinstance(end, str):
        raise cx.error("`sep` and `end` must be constant strings")
    line = text.concatenate(
        cx, [text.join(cx, sep, [text.formatted(cx, v, "s") for v in values]), end]
    )
    split_union(cx, line, lambda option: _append(cx, text.as_text(option), file is sys.stderr))


def _append(cx: Context, line: Text, to_stderr: bool) -> None:
    from oxide.codegen.frontend.data import print_log

    def number_of(template: str, values: Sequence[Any]) -> int:
        classes = [np.uint64 if kind_of(value) == UINT else python_type(value) for value in values]
        return print_log.format_number(cx, PrintFormat(template, tuple(classes), to_stderr))

    print_log.append(
        cx, [word for piece in _pieces(line) for word in _record(cx, piece, number_of)]
    )


def _pieces(line: Text) -> list[Text]:
    """Split `line` so that each mixed number is its own piece, with a format for each type."""
    pieces, values = [Text("", ())], iter(line.values)
    for text_before, field, spec, conversion in string.Formatter().parse(line.template):
        pieces[-1].template += literal(text_before)
        if field is None:
            continue
        value, template = next(values), f"{{{'!' * bool(conversion)}{conversion or ''}:{spec}}}"
        if is_mixed(value):
            pieces += Text(template, (value,)), Text("", ())
        else:
            pieces[-1] = Text(pieces[-1].template + template, (*pieces[-1].values, value))
    return [piece for piece in pieces if piece.template] or pieces


def _record(cx: Context, piece: Text, number_of: Callable[[str, Sequence[Any]], int]) -> list[Any]:
    """The words that `piece` adds to the log: the number of its format, then its values."""

    def as_words(number: Any) -> tuple[int, Any]:
        kind = number_kind(number)
        kind = UINT if kind == INT and type(number) is int and 2**63 <= number < 2**64 else kind
        number = Scalar(to_ir(cx, number, kind, "wrap"), kind.weak)
        template = piece.template.replace("!r", "!s", kind.weak)
        is_float = kind.type.is_float
        bits = reinterpret(cx, number, integer_type(False, kind.type.bits)) if is_float else number
        return number_of(template, [number]), Scalar(cx.value("cast", [bits.value], ir.U64))

    if any(map(is_mixed, piece.values)):
        return list(split_types(cx, as_words, *piece.values))
    words = [number_of(piece.template, piece.values)]
    for value in piece.values:
        words += value.fields.values() if isinstance(value, Record) else [value]
    return words


def _constant(cx: Context, owner: Any, name: str) -> str:
    if not isinstance(owner, str):
        raise cx.error(f"in a kernel, `.{name}` needs a constant string before the dot")
    return owner


@method(str, "join")
def _join(cx: Context, separator: Any, iterable: Any, /) -> Any:
    pieces = sequences.collect(cx, iterable)
    for piece in pieces:
        for option in piece.options if isinstance(piece, Union) else (piece,):
            if not issubclass(python_type(option), str):
                raise cx.python_error(TypeError, f"`join` needs strings, not {describe(option)}")
    return text.join(cx, _constant(cx, separator, "join"), pieces)


@method(str, "format")
def _format(cx: Context, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    template = _constant(cx, template, "format")
    if is_constant((*args, *kwargs.values())):
        return cx.call_on_host(template.format, *args, **kwargs)
    named = {str(position): value for position, value in enumerate(args)} | kwargs
    pieces: list[Any] = []
    position = 0
    for prefix, name, spec, conversion in cx.call_on_host(_fields, template):
        pieces.append(prefix)
        if name is None:
            continue
        if not name:
            name, position = str(position), position + 1
        if name not in named or "{" in spec or conversion not in (None, "r", "s", "a"):
            raise cx.error(f"a kernel cannot fill the field `{{{name}}}`", "write an f-string")
        pieces.append(text.formatted(cx, named[name], conversion or "", spec))
    return text.concatenate(cx, pieces)


def _fields(template: str) -> tuple[Any, ...]:
    return tuple(string.Formatter().parse(template))
