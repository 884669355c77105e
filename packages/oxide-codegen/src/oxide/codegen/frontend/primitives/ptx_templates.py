"""Checks the text of a user's PTX, and makes it safe to put beside the compiler's own."""

import re
from collections.abc import Sequence

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.target import address_bits

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("[^"\n]*")', re.S)
_STRING = re.compile(r'"[^"\n]*"')
_OPERAND = re.compile(r"\$([0-9]+)")
_MISTAKES = (
    (r"[^\t\n\r -~]", "is not a character of PTX", "only comments may have others than ASCII"),
    (r"\$(?![0-9]{1,4}(?![\w$]))[\w${]*", "is not an operand", "they are `$0`, `$1`..."),
    (r"%[0-9]+", "is how CUDA C++ names an operand", "write `$` for its `%`"),
    (r"%%\w*", "is how CUDA C++ names a special register", "write one `%`"),
    (
        r"%(?:(?:r|rs|rd|rq|p|f|low)_?[0-9]\w*|SPL?\b)",
        "may be one of the compiler's registers",
        "declare your own without the `%`, as in `.reg .b32 t;`",
    ),
    (r"/\*", "opens a comment that is never closed", ""),
)
_IMPURE = re.compile(r"\[|\.sync\b|\bactivemask\b|%(?:clock|globaltimer|smid|warpid|pm[0-9])\w*")
_STORE = re.compile(
    r"(?<![\w.])(?:st|stmatrix|atom|red|cp)\.(?![\w.]*prefetch)[^;\[]*\[\s*(?:\$([0-9]+))?"
)
_REGISTERS = {1: "%p", 8: "%rs", 16: "%rs", 32: "%r", 64: "%rd"}


def checked(cx: Context, template: str, count: int) -> str:
    """The template without its comments, if it suits `count` results and operands."""
    code = _COMMENT_OR_STRING.sub(lambda found: found[1] or " ", template)
    for pattern, problem, hint in _MISTAKES:
        if found := re.search(pattern, code):
            raise cx.error(f"in this PTX, {found[0]!a} {problem}", hint)
    unquoted, depth = _STRING.sub("", code), 0
    if '"' in unquoted:
        raise cx.error("this PTX has a quote that is never closed")
    for brace in re.findall("[{}]", unquoted):
        depth += 1 if brace == "{" else -1
        if depth < 0:
            break
    if depth:
        raise cx.error("the braces of this PTX do not match", "each template is a scope of its own")
    used = set(map(int, _OPERAND.findall(code)))
    if used and max(used) >= count:
        raise cx.error(
            f"this PTX names `${max(used)}`, but its results and operands are only {count}",
            "they are numbered from `$0`, the results first",
        )
    return " ".join(code.split())


def require_results_set(cx: Context, code: str, results: int) -> None:
    if unset := set(range(results)) - set(map(int, _OPERAND.findall(code))):
        raise cx.error(
            f"this PTX never sets its result `${min(unset)}`",
            "the results are numbered first, and then the operands",
        )


def require_pure(cx: Context, code: str) -> None:
    if found := _IMPURE.search(code):
        what = "memory" if found[0] == "[" else f"`{found[0]}`"
        raise cx.error(
            f"this PTX uses {what}, so it does not depend on its operands alone", "drop `pure=True`"
        )


def stores(code: str) -> list[int | None]:
    """The operand that each store goes through, or `None` if its address is computed."""
    return [int(number) if number else None for number in _STORE.findall(code)]


def with_typed_registers(
    code: str, values: Sequence[ir.Type | str], results: int, in_place: bool
) -> str:
    """`code`, in a scope that has a register for each of `values` that is not an immediate.

    LLVM's registers are bare bits. With typed ones the assembler refuses an `i32` in `add.f32`,
    and a template that changes an operand changes only its copy.
    """
    names: list[str] = []
    before, after = [], []
    position = 0
    for at, value in enumerate(values):
        if isinstance(value, str):
            names.append(value)
            continue
        if in_place and at < results:
            # An asynchronous instruction may still be writing it, so it cannot be copied.
            names.append(f"${position}")
        else:
            name, declared, moved = _register(value)
            names.append(f"{name}_{at}")
            before.append(f".reg .{declared} {names[at]};")
            if at < results:
                after.append(f"mov.{moved} ${position}, {names[at]};")
            else:
                before.append(f"mov.{moved} {names[at]}, ${position};")
        position += 1
    code = _OPERAND.sub(lambda operand: names[int(operand[1])], code)
    statements = re.sub(r'("[^"]*")|; ?', lambda found: found[1] or ";\n\t", code).strip()
    return "\n\t".join(["{", *before, "{", statements, "}", *after, "}"])


def _register(type: ir.Type) -> tuple[str, str, str]:
    """The stem of its name, its type, and the type of a move."""
    if type is ir.BOOL:
        return "%p", "pred", "pred"
    bits = address_bits(type) if type.is_pointer else max(type.bits, 16)
    if type in (ir.F32, ir.F64):
        return "%f", f"f{bits}", f"b{bits}"
    return _REGISTERS[bits], f"{'s' if type.kind == 'signed' else 'b'}{bits}", f"b{bits}"
