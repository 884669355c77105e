"""`print`. A thread appends its numbers to a log, and the host formats them after the launch."""

import sys
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import text, views
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.natives import handles
from oxide.codegen.frontend.numbers.arithmetic import add, multiply
from oxide.codegen.frontend.numbers.comparison import compare
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import number_kind
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.values import Record, Scalar, Text
from oxide.runtime.abi import LOG_WORDS, PrintFormat

_WORD = ir.I64.size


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
    each(cx, line, lambda option: _append(cx, text.as_text(option), file is sys.stderr))


def _append(cx: Context, line: Text, to_stderr: bool) -> None:
    format = PrintFormat(line.template, tuple(map(python_type, line.values)), to_stderr)
    log = cx.print_log().pointer
    words = [cx.print_formats.setdefault(format, len(cx.print_formats)) + 1]
    for value in line.values:
        words += value.fields.values() if isinstance(value, Record) else [value]
    operands = [log.value, ir.Constant(ir.I64, len(words))]
    taken = cx.value(
        "gpu.atomic", operands, ir.I64, operation="add", order="relaxed", scope="device"
    )
    start = add(cx, Scalar(taken, weak=True), 1)

    def write() -> None:
        for position, word in enumerate(words):
            place = views.moved(cx, log, multiply(cx, add(cx, start, position), _WORD))
            cx.emit("store", [place.value, to_ir(cx, word, number_kind(word))], align=_WORD)

    branch(cx, compare(cx, "le", start, LOG_WORDS - len(words)), write, lambda: None)
