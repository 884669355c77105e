"""Compiling a Python function for a C++ kernel to call."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, cast

import numpy as np

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context, Options
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import kind_of_class, numpy_type
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.primitives.foreign import as_declared
from oxide.codegen.frontend.signature import Argument
from oxide.codegen.frontend.structure import describe
from oxide.codegen.jit.externs import Prototype, read_prototype
from oxide.codegen.jit.specialization import array_spec, compiling, translate
from oxide.codegen.llvm.plan import make_plan
from oxide.codegen.target import Target
from oxide.runtime.abi import ARCHITECTURES, ArraySpec
from oxide.runtime.abi.signature import Fixed, Node
from oxide.runtime.host_stack import on_deep_stack

_NEEDS_A_LAUNCH = {
    "gpu.shared": "allocate shared memory, as block-wide collectives do",
    "gpu.dynamic_shared": "use dynamic shared memory",
    "gpu.tensor_map": "use a tensor map",
    "gpu.grid_barrier": "synchronise the grid",
    "gpu.named_barriers": "take a named barrier, whose number the C++ may also use",
}
_MET_BY_ANY_LAUNCH = ("every_thread", "real_threads")


@dataclass(frozen=True)
class Export:
    """A Python function as a device function with C linkage. See `export`."""

    ptx: str = field(repr=False)
    """A module to link with the C++."""
    declaration: str
    """The text of a header that declares the function."""


def export(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    target: str = "sm_75",
    checks: bool = True,
    fma: bool = True,
    fast_math: bool = False,
) -> Export:
    """Compile an annotated function, with the names that it reads as they are now, for C++.

    Numbers are passed by value, and an `ox.Array[T]` or `ox.Mut[T]` as a pointer and a length.
    Where Python would raise, it does what a failed `assert` does in CUDA C++: it prints the
    exception and its Python line, and the kernel ends with `cudaErrorAssert`.

    Args:
        name: The symbol, if it is not the Python function's name.
        target: The oldest chip that it will be linked for.
        checks, fma, fast_math: As for `kernel`.

    Raises:
        CompileError: The source cannot be compiled, or needs what only Oxide's launches provide.
        TypeError: An annotation is missing, or has no C++ equivalent.
        ValueError: There is no such chip, or a device function cannot have that name.
    """
    prototype = read_prototype(function, name, dict(sys._getframe(1).f_locals))
    if target not in ARCHITECTURES:
        raise ValueError(f"unknown chip {target!r}; choose from {', '.join(ARCHITECTURES)}")
    chip, arguments = Target.named(target), _arguments(function, prototype)
    options = Options(
        checks=checks, fma=fma, fast_math=fast_math, max_blocks=None, is_exported=True
    )
    code = function.__code__
    heading = ir.Location(code.co_filename, code.co_firstlineno, 0, code.co_name)
    try:
        with compiling():
            kernel = _translate(prototype.symbol, arguments, chip, options)
            for op in kernel.body.walk():
                op.location = _or_heading(op.location, heading).for_user()._replace(caller=None)
            result = prototype.result.type if prototype.result else None
            from oxide.codegen import ptx  # It imports LLVM, which a warm start does without.

            text = on_deep_stack(lambda: ptx.emit_function(make_plan(kernel, chip, []), result))
    except CompileError as error:
        raise CompileError(
            error.problem, error.hint, _or_heading(error.location, heading)
        ) from None
    return Export(text, prototype.declaration(with_lengths=True))


def _arguments(function: Any, prototype: Prototype) -> list[Argument]:
    def argument(name: str, node: Node, access: Any = None) -> Argument:
        return Argument(name, inspect.Parameter.POSITIONAL_ONLY, node, access or "mut")

    result = prototype.result.python_type if prototype.result else None
    arguments = [argument("function", Fixed(function)), argument("result", Fixed(result))]
    for name, kind, access in prototype.parameters:
        if kind is None:
            raise TypeError(f"the array `{name}` needs a dtype, as in `ox.Array[ox.f32]`")
        array = ArraySpec(np.dtype(numpy_type(kind.type)), 1, unit_axis=0)
        arguments.append(argument(name, array if access else kind.python_type, access))
    return arguments


def _translate(name: str, arguments: list[Argument], chip: Target, options: Options) -> ir.Kernel:
    translation = translate(cast(FunctionType, _entry), arguments, chip, options, array_spec)
    kernel = translation.kernel
    kernel.name = name
    for op in kernel.body.walk():
        what = _NEEDS_A_LAUNCH.get(op.name)
        if op.name == "gpu.require" and op.attributes["what"] not in _MET_BY_ANY_LAUNCH:
            what = "set conditions on the launch"
        if op.name == "target.extern" and op.attributes["symbol"] == kernel.name:
            what = "call a C++ function of its own name"
        if what:
            raise _refusal(what, op.location)
    if translation.print_log:
        raise _refusal("print")
    if translation.hidden:
        raise _refusal(f"reach the array `{translation.params[-1].name}` by name")
    if translation.cluster:
        raise _refusal("rely on the shape of the cluster")
    # An array's stride is known, so only its address and its length are passed.
    strides = {kernel.parameters.index(pointer) + 2 for pointer in translation.pointers}
    kernel.parameters = [p for at, p in enumerate(kernel.parameters) if at not in strides]
    return kernel


def _refusal(what: str, location: ir.Location | None = None) -> CompileError:
    hint = "the C++ kernel owns the launch and its memory: pass an array as an argument"
    return CompileError(f"an exported function cannot {what}", hint, location)


def _or_heading(location: ir.Location | None, heading: ir.Location) -> ir.Location:
    if location is None:
        return heading
    place = location.for_user()
    return heading if place.internal or place.file == __file__ else location


def _entry(function: Any, result: Any, *arguments: Any) -> None:
    _give(function(*arguments), result)


@primitive
def _give(cx: Context, value: Any, result: Any) -> None:
    cx.emit("gpu.require", what="real_threads", value=True)
    if result is not None:
        kind = kind_of_class(result)
        assert kind is not None
        cx.emit("target.give", [to_ir(cx, as_declared(cx, value, kind, "the result"), kind)])
    elif value is not None:
        raise cx.python_error(TypeError, f"the result must be None, not {describe(value)}")
