"""Inline PTX (`asm`, `ox.ptx`). Only this module reads a template; the rest use its traits."""

import re
import struct
from collections.abc import Sequence
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import Kind, is_python_constant, kind_of, number_kind
from oxide.codegen.frontend.library import scalars
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.permissions import require_writable, whole_array
from oxide.codegen.frontend.primitives import foreign
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.values import Array, Scalar
from oxide.codegen.target import address_bits
from oxide.ir.dialects.definition import Trait

WGMMA_DRAIN = "wgmma.wait_group.sync.aligned 0;"
"""Waits for all of the warpgroup's wgmmas."""


@primitive
def asm(
    cx: Context,
    /,
    template: str,
    *operands: Any,
    returns: Any = (),
    updates: Any = (),
    writes: tuple[int, ...] = (),
    effects: bool = True,
    version: str | None = None,
    **facts: Any,
) -> Any:
    """PTX, in which `$0`, `$1`... are the results and then the operands; an array is its address.

    The results have the dtypes in `returns`, followed by new values of the numbers in `updates`.
    `writes` has the positions of the arrays that it stores to. `version`, such as "8.4", is the PTX
    version that it needs, if that is newer than the chip's first. `facts` are the `traits` that the
    back end must know of, and the attributes that go with them: see `Trait` in the IR's dialects.
    """
    if not cx.target.is_gpu:
        advice = "give it a model, under `if not ox.target.is_gpu`"
        raise foreign.without_model(cx, "raw PTX", advice)
    types = [
        scalars.scalar_type(cx, dtype)
        for dtype in (returns if type(returns) is tuple else [returns])
    ]
    tied = sequences.collect(cx, updates)
    op = _emit_asm(
        cx, template, operands, types, tied, writes, effects=effects, version=version, **facts
    )
    return tuple(map(Scalar, op.results)) if type(returns) is tuple else Scalar(op.result)


def _emit_asm(
    cx: Context,
    template: str,
    operands: Sequence[Any],
    returns: Sequence[ir.Type],
    updates: Sequence[Any],
    writes: tuple[int, ...],
    *,
    effects: bool,
    version: str | None,
    traits: tuple[Trait, ...] = (),
    **facts: object,
) -> ir.Op:
    for at in writes:
        if isinstance(operands[at], Array):
            require_writable(cx, operands[at])
    values = [_asm_operand(cx, operand) for operand in (*operands, *updates)]
    types = [*returns, *(value.type for value in values[len(operands) :])]
    # LLVM aborts the process on an operand that does not exist.
    for number in re.findall(r"\$([0-9]*)", template):
        if not number or int(number) >= len(types) + len(operands):
            raise cx.error(f"in this PTX, `${number}` is no result or operand")
    # Two traits follow from the signature: an impure result may come from another thread, and
    # registers that are updated in place are taken for an MMA's accumulator.
    if effects and types:
        traits += ("communicates",)
    if updates:
        traits += ("needs_peers",)
    if traits:
        facts["traits"] = traits
    if version is not None:
        facts["version"] = _ptx_version(cx, version)
    required = {"template": template, "effects": effects, "writes": writes, "tied": len(updates)}
    return cx.emit("target.asm", values, types, **required, **facts)


def _ptx_version(cx: Context, version: Any) -> tuple[int, ...]:
    if version is None:
        return ()
    if not isinstance(version, str) or not re.fullmatch(r"[0-9]{1,2}\.[0-9]", version):
        raise cx.python_error(TypeError, 'a PTX version is a constant string such as "8.4"')
    return tuple(map(int, version.split(".")))


def _asm_operand(cx: Context, operand: Any) -> ir.Value:
    if isinstance(operand, Array):
        return whole_array(cx, operand).pointer.value
    if isinstance(operand, Scalar) and not operand.cases:
        return operand.value
    kind = kind_of(operand)
    if kind is None:
        raise cx.python_error(TypeError, f"PTX takes numbers and arrays, not {describe(operand)}")
    return to_ir(cx, operand, kind)


_MAX_VALUES = 512


@primitive
def inline_ptx(
    cx: Context,
    template: Any,
    operands: tuple[Any, ...],
    returns: Any,
    updates: Any,
    writes: Any,
    pure: Any,
    version: Any,
    model: Any,
) -> Any:
    """See `ox.ptx`. Every target makes the same checks, so a CPU finds the mistakes too."""
    if not isinstance(template, str):
        problem = f"the template must be a constant string, not {describe(template)}"
        raise cx.python_error(TypeError, problem, "pass run-time numbers as operands")
    if not isinstance(pure, bool):
        raise cx.python_error(TypeError, "`pure` must be the constant True or False")
    if returns is not None and updates is not None:
        raise cx.error("PTX has either `returns` or `updates`, not both")
    _ptx_version(cx, version)
    tied = _as_tuple(cx, updates)
    types = [scalars.scalar_type(cx, dtype) for dtype in _as_tuple(cx, returns)]
    types += [_number(cx, value).type for value in tied]
    if len(types) + len(operands) > _MAX_VALUES:
        raise cx.error(f"PTX takes at most {_MAX_VALUES} results and operands")
    code = _checked_template(cx, template, len(types) + len(operands))
    _require_results_set(cx, code, len(types) - len(tied))
    if pure:
        _require_pure(cx, code)
    forms = [_register_or_immediate(cx, operand) for operand in operands]
    written = _written(cx, code, operands, writes, len(types))
    # A pure template may read a special register, and a model does not show a template's effects.
    if "%" in code if pure else not cx.target.is_gpu:
        cx.emit("gpu.require", what="real_threads", value=True)

    if cx.target.is_gpu:
        kept = [at for at, form in enumerate(forms) if not isinstance(form, str)]
        values = [*types, *forms]
        op = _emit_asm(
            cx,
            _with_typed_registers(code, values, len(types), in_place=bool(tied)),
            [operands[at] for at in kept],
            types[: len(types) - len(tied)],
            tied,
            tuple(map(kept.index, written)),
            effects=not pure,
            version=version,
            legend=", ".join(f"${n} is {_legend(v)}" for n, v in enumerate(values)),
            **facts_from_text(code),
        )
        results = tuple(map(Scalar, op.results))
    elif model is None:
        raise foreign.without_model(
            cx, "raw PTX", "give it a `model`, which does the same in Python"
        )
    else:
        moved = [at + len(tied) for at in written]
        given = foreign.call_model(cx, model, (*tied, *operands), moved, "name it in `writes`")
        results = _model_results(cx, given, types, _is_sequence(returns) or _is_sequence(updates))
    if _is_sequence(returns) or _is_sequence(updates):
        return results
    return results[0] if results else None


def _is_sequence(value: Any) -> bool:
    return issubclass(python_type(value), tuple | list)


def _as_tuple(cx: Context, value: Any) -> tuple[Any, ...]:
    if _is_sequence(value):
        return tuple(sequences.collect(cx, value))
    return () if value is None else (value,)


def _number(cx: Context, value: Any) -> Kind:
    if kind_of(value) is None:
        raise cx.python_error(TypeError, f"`updates` takes numbers, not {describe(value)}")
    return number_kind(value)


def _register_or_immediate(cx: Context, operand: Any) -> ir.Type | str:
    """The type of an operand's register, or its text as an immediate."""
    if isinstance(operand, Array):
        return foreign.addressable(cx, operand).pointer.type
    kind = kind_of(operand)
    if kind is None:
        raise cx.python_error(TypeError, f"PTX takes numbers and arrays, not {describe(operand)}")
    if not is_python_constant(operand) or kind.type is ir.BOOL:
        return kind.type
    if kind.type.is_float:
        return "0d" + struct.pack(">d", operand).hex()
    if not -(1 << 63) <= operand < 1 << 64:
        raise cx.error(f"the constant {operand} does not fit the 64 bits of a PTX immediate")
    return str(int(operand))


def _legend(value: ir.Type | str) -> str:
    if isinstance(value, str):
        return "an immediate"
    if value.is_pointer:
        return f"a {address_bits(value)}-bit {value.name.removeprefix('ptr.')} address"
    return value.name


def _written(cx: Context, code: str, operands: Sequence[Any], writes: Any, first: int) -> list[int]:
    """The positions of the operands that are views of the arrays in `writes`."""
    arrays = {at: value for at, value in enumerate(operands) if isinstance(value, Array)}
    names = set()
    for array in _as_tuple(cx, writes):
        if not isinstance(array, Array):
            raise cx.python_error(TypeError, f"`writes` takes arrays, not {describe(array)}")
        names.add(array.provenance.name)
    if unknown := names - {array.provenance.name for array in arrays.values()}:
        raise cx.error(f"`{min(unknown)}` is in `writes`, but no part of it is an operand")
    written = [at for at, array in arrays.items() if array.provenance.name in names]
    for at in written:
        require_writable(cx, arrays[at])
    for number in _store_operands(code):
        if number is not None and number - first in arrays.keys() - written:
            name = arrays[number - first].provenance.name
            raise cx.error(f"this PTX stores to `{name}`", "name that array in `writes`")
        if number is None and arrays and writes is None:
            hint = "name the array in `writes`, or pass `writes=()` if it is none of the operands"
            raise cx.error("this PTX stores to memory", hint)
    return written


def _model_results(
    cx: Context, given: Any, types: Sequence[ir.Type], as_tuple: bool
) -> tuple[Any, ...]:
    values = _as_tuple(cx, given)
    if len(values) != len(types) or (bool(types) and as_tuple != _is_sequence(given)):
        wanted = f"a tuple of {len(types)}" if as_tuple else "a number" if types else "None"
        raise cx.python_error(TypeError, f"the model must return {wanted}, not {describe(given)}")
    return tuple(
        foreign.as_declared(cx, value, Kind(type), "the model's result", wrap=True)
        for value, type in zip(values, types, strict=True)
    )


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
# A user's wait is no "mma_wait": it may be predicated, and so cannot be relied on.
_TRAITS: dict[Trait, str] = {
    "async_mma": r"wgmma\.mma",
    "mma_commit": r"wgmma\.commit_group",
    "bulk_copy": r"cp\.(?:reduce\.)?async\.bulk",
    "cluster": r"barrier\.cluster",
}
_REGISTERS = {1: "%p", 8: "%rs", 16: "%rs", 32: "%r", 64: "%rd"}


def facts_from_text(code: str) -> dict[str, Any]:
    """The `facts` of a user's PTX, which has no other way to declare them."""
    traits = tuple(trait for trait, pattern in _TRAITS.items() if re.search(pattern, code))
    return {"traits": traits, **({"drain": WGMMA_DRAIN} if "async_mma" in traits else {})}


def _checked_template(cx: Context, template: str, count: int) -> str:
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


def _require_results_set(cx: Context, code: str, results: int) -> None:
    if unset := set(range(results)) - set(map(int, _OPERAND.findall(code))):
        raise cx.error(
            f"this PTX never sets its result `${min(unset)}`",
            "the results are numbered first, and then the operands",
        )


def _require_pure(cx: Context, code: str) -> None:
    if found := _IMPURE.search(code):
        what = "memory" if found[0] == "[" else f"`{found[0]}`"
        raise cx.error(
            f"this PTX uses {what}, so it does not depend on its operands alone", "drop `pure=True`"
        )


def _store_operands(code: str) -> list[int | None]:
    """The operand that each store goes through, or `None` if its address is computed."""
    return [int(number) if number else None for number in _STORE.findall(code)]


def _with_typed_registers(
    code: str, values: Sequence[ir.Type | str], results: int, in_place: bool
) -> str:
    """`code`, in a scope that has a register for each of `values` that is not an immediate.

    LLVM's registers are bare bits. With typed ones ptxas refuses an `i32` in `add.f32`,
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
            # An asynchronous instruction may still be writing this register: do not copy it.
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
    """The register's name prefix, its declared type, and the type of a `mov` to or from it."""
    if type is ir.BOOL:
        return "%p", "pred", "pred"
    bits = address_bits(type) if type.is_pointer else max(type.bits, 16)
    if type in (ir.F32, ir.F64):
        return "%f", f"f{bits}", f"b{bits}"
    return _REGISTERS[bits], f"{'s' if type.kind == 'signed' else 'b'}{bits}", f"b{bits}"
