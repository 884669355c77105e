"""Appends entries to the print log, which `abi.PrintLog` describes.

An array is copied to the log at the moment that it is formatted, so a later write changes no text.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.kinds import INT, number_kind
from oxide.codegen.frontend.numbers.arithmetic import add, multiply
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.permissions import require_whole
from oxide.codegen.frontend.values import Array, Record, Scalar, Text
from oxide.runtime.abi import LOG_WORDS, PrintFormat
from oxide.runtime.abi.image import PRINT_EDGE_ITEMS, PRINT_THRESHOLD

_WORD = ir.I64.size


def format_number(cx: Context, format: PrintFormat) -> int:
    """The first word of an entry with this format."""
    return cx.print_formats.setdefault(format, len(cx.print_formats)) + 1


def append(
    cx: Context,
    words: Sequence[Any],
    more: Any = 0,
    write_more: Callable[[Scalar], None] | None = None,
) -> Any:
    """Append `words`, and `more` for `write_more` to fill, if all fit. Returns their position."""
    log, count = cx.print_log().pointer, add(cx, more, len(words))
    operands = [log.value, to_ir(cx, count, INT)]
    taken = cx.value(
        "gpu.atomic", operands, ir.I64, operation="add", order="relaxed", scope="device"
    )
    start = add(cx, Scalar(taken, weak=True), 1)

    def place(position: int) -> Scalar:
        return arrays.moved(cx, log, multiply(cx, add(cx, start, position), _WORD))

    def write() -> None:
        for position, word in enumerate(words):
            operands = [place(position).value, to_ir(cx, word, number_kind(word))]
            cx.emit("store", operands, align=_WORD)
        if write_more is not None:
            write_more(place(len(words)))

    branch(cx, compare(cx, "le", add(cx, start, count), LOG_WORDS), write, lambda: None)
    return start


def array_text(cx: Context, array: Array, conversion: str, spec: str) -> Text:
    """`str` or `repr` of an array, as a field that refers to a new entry with its elements."""
    require_whole(cx, array)
    dtype, shape = array.dtype, array.shape
    shown = [cx.call(_shown_length, length, shape) for length in shape]
    count = cx.call(math.prod, tuple(shown))

    def copy_to(pointer: Scalar) -> None:
        align = math.gcd(_WORD, dtype.itemsize, dtype.alignment)
        slot = replace(cx.print_log(), dtype=dtype, shape=(), strides=(), align=align)

        def copy(number: Any) -> None:
            source, rest = array.pointer, number
            for length, kept, stride in reversed([*zip(shape, shown, array.strides, strict=True)]):
                rest, index = cx.call(_last_index, rest, kept, length)
                source = arrays.moved(cx, source, multiply(cx, index, stride))
            target = arrays.moved(cx, pointer, multiply(cx, number, dtype.itemsize))
            element = replace(array, pointer=source, shape=(), strides=())
            arrays.assign(cx, replace(slot, pointer=target), element)

        cx.iterate(cx.call(range, count), copy)

    format = PrintFormat(f"{{!{conversion}}}", (int,) * len(shape), array=_untitled(dtype))
    more = cx.call(_words, count, dtype.itemsize)
    position = append(cx, [format_number(cx, format), *shape], more, copy_to)
    return Text(f"{{:{spec}}}", (Record(str, {"position": position}),))


def _shown_length(length: int, shape: tuple[int, ...]) -> int:
    return min(length, 2 * PRINT_EDGE_ITEMS) if math.prod(shape) > PRINT_THRESHOLD else length


def _last_index(number: int, shown: int, length: int) -> tuple[int, int]:
    """Split a flat index among the shown elements. Gives the rest, and an index along the axis."""
    rest, index = divmod(number, max(shown, 1))
    return rest, index if index < PRINT_EDGE_ITEMS else index + length - shown


def _words(count: int, itemsize: int) -> int:
    return (count * itemsize + _WORD - 1) // _WORD


def _untitled(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The same layout without the titles, which may hold the user's classes."""
    if dtype.subdtype is not None:
        return np.dtype((_untitled(dtype.base), dtype.shape))
    if dtype.fields is None or dtype.names is None:
        return dtype
    fields = [dtype.fields[name] for name in dtype.names]
    formats, offsets = [_untitled(field[0]) for field in fields], [field[1] for field in fields]
    layout = {"names": dtype.names, "formats": formats, "offsets": offsets}
    description: Any = {**layout, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    untitled: np.dtype[Any] = np.dtype(description)
    return untitled
