"""Calls between kernels and CUDA C++: the calling convention, exported functions, and linking."""

import re
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import ClassVar

from oxide import ir
from oxide.codegen.cache import cached
from oxide.codegen.errors import CompileError
from oxide.codegen.llvm import writer
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx import assembly, atomics, linker, user_templates
from oxide.codegen.ptx.lowering import PtxLowering

rules, function_rules = Rules(), Rules()


def c_type(type: ir.Type) -> str:
    """The LLVM type in the C++ ABI: pointers are generic, narrow floats structs like `__half`."""
    if type.is_pointer:
        return "ptr"
    plain = writer.scalar_type(type)
    return f"{{{plain}}}" if type.is_narrow_float else plain


def extension(type: ir.Type) -> str:
    """The attribute that extends an integer of under 32 bits to 32."""
    if type.bits >= 32 or type.is_float:
        return ""
    return "signext" if type.kind == "signed" else "zeroext"


def to_c(lowering: Lowering, value: ir.Value) -> Operand:
    operand, type = lowering.operand(value), c_type(value.type)
    if value.type.is_narrow_float:
        return lowering.out.value(type, f"insertvalue {type} poison, {operand}, 0")
    return lowering.out.convert("addrspacecast", operand, type)


def from_c(lowering: Lowering, operand: Operand, type: ir.Type) -> Operand:
    if type.is_narrow_float:
        return lowering.out.value(lowering.type(type), f"extractvalue {operand}, 0")
    return operand


@rules("target.extern")
def _extern(lowering: Lowering, op: ir.Op) -> Operand | None:
    out, symbol = lowering.out, op.attributes["symbol"]
    parameters = [f"{c_type(value.type)} {extension(value.type)}" for value in op.operands]
    result = f"{extension(op.result.type)} {c_type(op.result.type)}" if op.results else "void"
    # `convergent`, since it may contain a barrier or a shuffle; `nobuiltin`, since it need not be
    # the C library's function of that name.
    out.globals[f"extern {symbol}"] = (
        f'declare {result} @"{symbol}"({", ".join(parameters)}) convergent nobuiltin nounwind'
    )
    names = [to_c(lowering, value).name for value in op.operands]
    given = out.invoke(result, f'@"{symbol}"', list(map(Operand, parameters, names)))
    if not op.results:
        return None
    return from_c(lowering, Operand(c_type(op.result.type), given.name), op.result.type)


class FunctionLowering(PtxLowering):
    """Lowers a device function that C++ calls.

    It has no launch of ours, and so no fault record. Its arrays are generic pointers, since the
    caller may keep them in any memory.
    """

    address_spaces: ClassVar[Mapping[ir.Type, int]] = {ir.SHARED: 3, ir.CONSTANT: 4}

    def __init__(self, plan: Plan, result: ir.Type | None) -> None:
        super().__init__(plan)
        self.result_type, self.result = result, self.out.alloca(8, 8)
        self._texts: dict[str, str] = {}

    def module(self) -> str:
        parameters = []
        for parameter in self.plan.kernel.parameters:
            given = self.out.fresh(c_type(parameter.type))
            parameters.append(f"{given.type} {extension(parameter.type)} {given.name}")
            self.values[parameter] = from_c(self, given, parameter.type)
        self.region(self.plan.kernel.body)
        type = self.result_type
        result = f"{extension(type)} {c_type(type)}" if type else "void"
        head = f'define {result} @"{self.plan.kernel.name}"({", ".join(parameters)})'
        attributes = f'convergent nobuiltin nounwind "no-builtins"{self.lines.function}'
        function = f"{head} {attributes} {{\n{self.out.body()}\n}}"
        return "\n".join([*self.out.globals.values(), function])

    def end_thread(self) -> None:
        type = self.result_type and c_type(self.result_type)
        self.out.end(
            f"ret {self.out.value(type, f'load {type}, {self.result}') if type else 'void'}"
        )

    def fault(self, op: ir.Op, values: Sequence[Operand]) -> None:
        if op.name == "index":
            self.fail(op, "IndexError: an index is out of bounds")
            return
        pieces = Formatter().parse(op.attributes["message"])
        message = "".join(text + "..." * (field is not None) for text, field, _, _ in pieces)
        self.fail(op, ": ".join(filter(None, [op.attributes["exception"].rstrip("'"), message])))

    def fail(self, op: ir.Op, message: str) -> None:
        """Do what a failed `assert` does in CUDA C++: report it, and stop the whole kernel."""
        assert op.location is not None
        place = op.location.for_user()
        arguments = [self._text(message), self._text(place.file), Operand("i32", str(place.line))]
        character_size = Operand("i64", "1")
        self.out.call(
            "void", "__assertfail", *arguments, self._text(place.function), character_size
        )
        self.out.call("void", "llvm.trap")
        self.out.end("unreachable")

    def _text(self, text: str) -> Operand:
        text = text.encode(errors="replace").decode() + "\0"
        name = self._texts.setdefault(text, f"@oxide_text{len(self._texts)}")
        self.out.globals[name] = (
            f"{name} = internal unnamed_addr addrspace(1) constant"
            f" [{len(text.encode())} x i8] c{writer.string_literal(text)}"
        )
        return self.out.convert("addrspacecast", Operand("ptr addrspace(1)", name), "ptr")

    def begin_polling(self, loop: ir.Op) -> None:
        """A fault traps, which stops every thread, so no wait needs a watchdog."""

    def poll(self, loop: ir.Op, before: Sequence[Operand], after: Sequence[Operand]) -> None:
        """Likewise."""


@function_rules("target.give")
def _give(lowering: FunctionLowering, op: ir.Op) -> None:
    lowering.out.do(f"store {to_c(lowering, op.operands[0])}, {lowering.result}")


@function_rules("gpu.prefetch")
def _prefetch(lowering: FunctionLowering, op: ir.Op) -> None:
    """Dropped, like the hints on loads and stores, since the array may not be in global memory."""


@function_rules("gpu.atomic", "target.asm")
def _in_global_memory(lowering: FunctionLowering, op: ir.Op) -> Operand | Sequence[Operand] | None:
    """These instructions name the global space, so check at run time that the arrays are in it."""
    out = lowering.out
    for pointer in (value for value in op.operands if value.type is ir.GLOBAL):
        is_global = out.call("i1", "llvm.nvvm.isspacep.global", lowering.operand(pointer))
        otherwise = out.branch(out.binary("xor", is_global, 1))
        lowering.fail(op, "ValueError: atomics and PTX need this array to be in global memory")
        out.begin(otherwise)
    return (atomics.rules | assembly.rules)[op.name](lowering, op)


_COMPLAINTS = (
    (
        r"Undefined reference to '([^']+)'",
        "none of the libraries defines `{}`",
        'define it as `extern "C" __device__`, and build with `nvcc -rdc=true`',
    ),
    (
        r"Prototype doesn't match for '([^']+)'",
        "`{}` is defined with other parameters, or another result, than are declared for it",
        "print the Python function's `declaration`, and compare it with the C++",
    ),
    (
        r"(?:Multiple definition of|Linking globals named) '([^']+)'",
        "more than one of the libraries defines `{}`",
        "",
    ),
    (
        r"max regcount of \d+ calls function '([^']+)'",
        "`{}` needs more registers than the kernel's `block` and `min_blocks` leave a thread",
        "declare smaller ones, or build a cubin with `nvcc -maxrregcount`",
    ),
)


def link_libraries(
    plan: Plan, ptx: bytes, libraries: Mapping[str, tuple[str, bytes]]
) -> bytes | None:
    """The cubin, if the kernel calls C++, from each digest's library. Raises `CompileError`."""
    calls = [op for op in plan.kernel.body.walk() if op.name == "target.extern"]
    if not calls:
        return None
    digests = list(dict.fromkeys(name for op in calls for name in op.attributes["libraries"]))
    chip, place = plan.target.architecture.name, calls[0].location
    inputs = {
        f"{at}-{re.sub(r'[^A-Za-z0-9.]', '_', libraries[digest][0])[-60:]}": libraries[digest][1]
        for at, digest in enumerate(digests, 1)
    }
    key = " ".join([linker.identity(), chip, *digests, ptx.decode()])
    try:
        return cached(key, lambda: linker.link(ptx, inputs, chip))
    except linker.NoLinkerError as error:
        problem = f"calling C++ needs nvJitLink, which did not start: {error}"
        raise CompileError(problem, "pip install nvidia-nvjitlink", place) from None
    except linker.LinkFailedError as failure:
        log = str(failure)
    for pattern, problem, hint in _COMPLAINTS:
        if found := re.search(pattern, log):
            call = next((op for op in calls if op.attributes["symbol"] == found[1]), calls[0])
            raise CompileError(problem.format(found[1]), hint, call.location)
    if f"({linker.KERNEL})" in log and (
        refusal := user_templates.refusal(ptx, user_templates.templates(plan.kernel), log)
    ):
        raise refusal
    raise CompileError(
        f"nvJitLink cannot link the kernel for {chip}:\n{log}",
        "a library is PTX or LTO-IR for this chip or an older one, or a cubin for this one,"
        " from `nvcc -rdc=true` of a version no newer than nvJitLink's",
        place,
    )
