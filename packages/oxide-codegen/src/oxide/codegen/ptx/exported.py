"""A function that C++ calls: it has no launch, and so no fault record."""

from collections.abc import Mapping, Sequence
from string import Formatter
from typing import ClassVar

from oxide import ir
from oxide.codegen.llvm import spelling
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx import assembly, atomics, c_calls
from oxide.codegen.ptx.lowering import PtxLowering

rules = Rules()


class FunctionLowering(PtxLowering):
    """Its arrays are generic pointers, since the caller may keep them in any memory."""

    address_spaces: ClassVar[Mapping[ir.Type, int]] = {ir.SHARED: 3, ir.CONSTANT: 4}

    def __init__(self, plan: Plan, result: ir.Type | None) -> None:
        super().__init__(plan)
        self.result_type, self.result = result, self.out.alloca(8, 8)
        self._texts: dict[str, str] = {}

    def module(self) -> str:
        parameters = []
        for parameter in self.plan.kernel.parameters:
            given = self.out.fresh(c_calls.c_type(parameter.type))
            parameters.append(f"{given.type} {c_calls.extension(parameter.type)} {given.name}")
            self.values[parameter] = c_calls.from_c(self, given, parameter.type)
        self.region(self.plan.kernel.body)
        type = self.result_type
        result = f"{c_calls.extension(type)} {c_calls.c_type(type)}" if type else "void"
        head = f'define {result} @"{self.plan.kernel.name}"({", ".join(parameters)})'
        attributes = f'convergent nobuiltin nounwind "no-builtins"{self.lines.function}'
        function = f"{head} {attributes} {{\n{self.out.body()}\n}}"
        return "\n".join([*self.out.globals.values(), function])

    def end_thread(self) -> None:
        type = self.result_type and c_calls.c_type(self.result_type)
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
            f" [{len(text.encode())} x i8] c{spelling.string(text)}"
        )
        return self.out.convert("addrspacecast", Operand("ptr addrspace(1)", name), "ptr")

    def begin_polling(self, loop: ir.Op) -> None:
        """A fault stops every thread, so none has to give up waiting."""

    def poll(self, loop: ir.Op, before: Sequence[Operand], after: Sequence[Operand]) -> None:
        """Likewise."""


@rules("target.give")
def _give(lowering: FunctionLowering, op: ir.Op) -> None:
    lowering.out.do(f"store {c_calls.to_c(lowering, op.operands[0])}, {lowering.result}")


@rules("gpu.prefetch")
def _prefetch(lowering: FunctionLowering, op: ir.Op) -> None:
    """Dropped, like the hints on loads and stores, since the array may not be in global memory."""


@rules("gpu.atomic", "target.asm")
def _in_global_memory(lowering: FunctionLowering, op: ir.Op) -> Operand | Sequence[Operand] | None:
    """These instructions name their memory space, and were written for a kernel's arguments."""
    out = lowering.out
    for pointer in (value for value in op.operands if value.type is ir.GLOBAL):
        is_global = out.call("i1", "llvm.nvvm.isspacep.global", lowering.operand(pointer))
        otherwise = out.branch(out.binary("xor", is_global, 1))
        lowering.fail(op, "ValueError: atomics and PTX need this array to be in global memory")
        out.begin(otherwise)
    return (atomics.rules | assembly.rules)[op.name](lowering, op)
