"""The methods of `str` that build text from run-time numbers."""

import string
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences, text
from oxide.codegen.frontend.natives import method
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.values import Union, is_constant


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
    for literal, name, spec, conversion in cx.call_on_host(_fields, template):
        pieces.append(literal)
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
