"""f-strings, `str` and `repr` of run-time values.

The result is a `Text`: a template and its numbers, which the host's own Python formats.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences
from oxide.codegen.frontend.data.objects import is_generated, special_method
from oxide.codegen.frontend.faults import literal
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.flow.unions import split_union, split_unions
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.numbers.mixed import is_mixed
from oxide.codegen.frontend.structure import describe, is_complex, is_time, python_type
from oxide.codegen.frontend.values import Array, Text, Union, is_constant
from oxide.runtime.abi.signature import is_named_tuple

_CONVERSIONS = {"s": str, "r": repr, "a": ascii}


def as_text(piece: str | Text) -> Text:
    return piece if isinstance(piece, Text) else Text(literal(piece), ())


def concatenate(cx: Context, pieces: Sequence[Any]) -> Any:
    return split_unions(cx, pieces, _concatenate)


def _concatenate(*pieces: str | Text) -> str | Text:
    texts = [as_text(piece) for piece in pieces]
    template = "".join(text.template for text in texts)
    values = tuple(value for text in texts for value in text.values)
    return Text(template, values) if values else template.format()


def join(cx: Context, separator: str, pieces: Sequence[Any]) -> Any:
    return concatenate(cx, [part for piece in pieces for part in (separator, piece)][1:])


def formatted(cx: Context, value: Any, conversion: str = "", spec: Any = "") -> Any:
    """What `f"{value!conversion:spec}"` gives."""
    if not isinstance(spec, str):
        raise cx.error("a format spec must be a constant")
    if isinstance(value, Union):
        return split_union(cx, value, lambda option: formatted(cx, option, conversion, spec))
    if is_constant(value) and not _is_shown_by_device(value, conversion):
        return cx.call_on_host(shown, value, conversion, spec)
    if kind_of(value) or is_complex(value):
        _check_spec(cx, python_type(value)(0), conversion, spec)
        # The host reads every number as a NumPy scalar, whose `repr` names its type.
        is_python = python_type(value) in (int, float, bool) and not is_mixed(value)
        conversion = "s" if conversion and is_python else conversion
        return Text(f"{{{'!' * bool(conversion)}{conversion}:{spec}}}", (value,))
    if isinstance(value, Array) or is_time(value):
        return _array(cx, value, conversion, spec)
    if not conversion and (method := special_method(cx, value, "__format__")):
        return cx.call(method, value, spec)
    if spec:
        raise cx.error(f"a kernel cannot apply a format spec to {describe(value)}")
    if conversion in ("", "s"):
        if isinstance(value, Text):
            return value
        if method := special_method(cx, value, "__str__"):
            return cx.call(method, value)
    return _repr(cx, value)


def _is_shown_by_device(constant: Any, conversion: str) -> bool:
    """The `__str__` of one of the language's own objects, such as `thread_idx`, is kernel code."""
    home = getattr(type(constant).__str__, "__module__", None) or ""
    return conversion in ("", "s") and home.startswith("oxide.lang.")


def _check_spec(cx: Context, sample: Any, conversion: str, spec: str) -> None:
    """Format a sample, so that a bad spec is an error at compile time."""
    cx.call_on_host(shown, sample, conversion, spec)
    if "{" in spec or "}" in spec:
        raise cx.error("a brace cannot be a fill character in a kernel")


def _array(cx: Context, value: Any, conversion: str, spec: str) -> Any:
    """The text of an array, a structured element or a time, which NumPy makes on the host."""
    from oxide.codegen.frontend.data import arrays, print_log, times

    array = value
    if is_time(value):
        array = arrays.allocate(cx, "local", (), times.dtype_of(value))
        arrays.assign(cx, array, value)
    elif not (conversion or array.shape or array.dtype.names):
        return formatted(cx, arrays.load(cx, array), "", spec)
    if spec and not conversion:
        hint = "format its elements, or call `np.set_printoptions` on the host"
        raise cx.error(f"a kernel cannot apply a format spec to {describe(value)}", hint)
    _check_spec(cx, "", conversion, spec)
    return print_log.array_text(cx, array, conversion or "s", spec)


def shown(value: Any, conversion: str, spec: str) -> str:
    return format(_CONVERSIONS[conversion](value) if conversion else value, spec)


def _repr(cx: Context, value: Any) -> Any:
    cls: Any = python_type(value)
    method = special_method(cx, value, "__repr__")
    is_default = is_named_tuple(cls) and method is not None and method.__module__ == "collections"
    if is_default or is_generated(getattr(method, "__wrapped__", None)):
        is_tuple = is_named_tuple(cls)
        names = cls._fields if is_tuple else [f.name for f in dataclasses.fields(cls) if f.repr]
        parts = [
            concatenate(cx, [f"{n}=", formatted(cx, cx.attribute(value, n), "r")]) for n in names
        ]
        name = cls.__name__ if is_tuple else cls.__qualname__
        return concatenate(cx, [f"{name}(", join(cx, ", ", parts), ")"])
    if method is not None:
        return cx.call(method, value)
    if cls is range or cls is slice:
        bounds = [
            formatted(cx, cx.attribute(value, name), "r") for name in ("start", "stop", "step")
        ]
        whole, short = ([f"{cls.__name__}(", join(cx, ", ", bounds[:n]), ")"] for n in (3, 2))
        has_step = cls is slice or compare(cx, "ne", cx.attribute(value, "step"), 1)
        return branch(cx, has_step, lambda: concatenate(cx, whole), lambda: concatenate(cx, short))
    if cls is dict:
        parts = [
            concatenate(cx, [formatted(cx, key, "r"), ": ", formatted(cx, item, "r")])
            for key, item in (sequences.entries(cx, value) or {}).items()
        ]
        return concatenate(cx, ["{", join(cx, ", ", parts), "}"])
    items = sequences.elements(cx, value)
    if items is None:
        raise cx.error(f"a kernel cannot format {describe(value)}", "format its numbers one by one")
    opening, closing = "[]" if cls is list else ("(", ",)" if len(items) == 1 else ")")
    return concatenate(
        cx, [opening, join(cx, ", ", [formatted(cx, item, "r") for item in items]), closing]
    )
