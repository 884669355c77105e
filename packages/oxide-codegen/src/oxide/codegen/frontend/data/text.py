"""Strings with run-time numbers in them. The host does the formatting, so it is Python's own."""

from collections.abc import Iterable
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.faults import literal
from oxide.codegen.frontend.numbers.kinds import kind_of
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Scalar, Text, is_constant

_CONVERSIONS = {"s": str, "r": repr, "a": ascii}


def as_text(piece: str | Text) -> Text:
    return piece if isinstance(piece, Text) else Text(literal(piece), ())


def concatenate(pieces: Iterable[str | Text]) -> str | Text:
    texts = [as_text(piece) for piece in pieces]
    template = "".join(text.template for text in texts)
    values = tuple(value for text in texts for value in text.values)
    return Text(template, values) if values else template.format()


def formatted(cx: Context, value: Any, conversion: str = "", spec: Any = "") -> str | Text:
    """What `f"{value!conversion:spec}"` gives."""
    if not isinstance(spec, str):
        raise cx.error("a format spec must be a constant")
    if is_constant(value):
        if isinstance(value, list | dict | set):
            cx.guards.contents(value)
        shown = _CONVERSIONS[conversion](value) if conversion else value
        return cx.call_on_host(format, shown, spec)  # type: ignore[no-any-return]
    kind = kind_of(value)
    if isinstance(value, Scalar) and kind is not None:
        sample = kind.python_type(0)
        cx.call_on_host(format, str(sample) if conversion else sample, spec)
        # The host sees every number as NumPy's, whose repr would name the type.
        conversion = "s" if conversion and kind.weak else conversion
        return Text(f"{{{'!' * bool(conversion)}{conversion}:{spec}}}", (value,))
    if isinstance(value, Text) and conversion in ("", "s") and not spec:
        return value
    if type(value) is tuple and not spec:
        items = [piece for item in value for piece in (", ", formatted(cx, item, "r"))]
        return concatenate(["(", *items[1:], ",)" if len(value) == 1 else ")"])
    raise cx.error(f"a kernel cannot format {describe(value)}", "format its numbers one by one")
