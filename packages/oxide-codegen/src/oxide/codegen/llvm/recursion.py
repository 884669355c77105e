"""Lowers recursion to jumps and a stack in local memory; docs/architecture.md says why."""

from dataclasses import dataclass, field

from oxide import ir
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.writer import Merge, Operand
from oxide.ir.analysis import StackFrame, stack_frame

rules = Rules()


@dataclass
class _Stack:
    layout: StackFrame
    top: Operand
    """Holds the address of the current frame, whose first word is the number of its return site."""
    entry: Merge
    unwinding: Merge
    resumptions: list[str] = field(default_factory=list)


def _move(lowering: Lowering, stack: _Stack, frames: int) -> Operand:
    out = lowering.out
    frame = out.offset(out.value("ptr", f"load ptr, {stack.top}"), frames * stack.layout.size)
    out.do(f"store {frame}, {stack.top}")
    return frame


@rules("recursion")
def _recursion(lowering: Lowering, op: ir.Op) -> list[Operand]:
    out, layout = lowering.out, stack_frame(op)
    entry, unwinding = (
        out.merge("call", lowering.types(op.operands)),
        out.merge("unwind", lowering.types(op.results)),
    )
    stack = lowering.stacks[op] = _Stack(layout, out.alloca(8, 8), entry, unwinding)
    lowering.saved_in_frame |= {
        value: (stack.top, offset) for value, offset in layout.saved.items()
    }
    lowering.frame_memory |= {local: (stack.top, offset) for local, offset in layout.arrays.items()}
    bottom = lowering.local_memory(layout.size * op.attributes["depth"], layout.align)
    out.do(f"store i32 0, {bottom}")
    out.do(f"store {bottom}, {stack.top}")
    out.jump(entry, lowering.operands(op))
    out.begin(entry)
    lowering.region(op.body, entry.phis)

    out.begin(unwinding)
    caller = out.value("i32", f"load i32, {_move(lowering, stack, 0)}")
    end = out.label("returned")
    cases = " ".join(f"i32 {n}, label %{label}" for n, label in enumerate(stack.resumptions, 1))
    out.end(f"switch {caller}, label %{end} [{cases}]")
    out.begin(end)
    return unwinding.phis


@rules("recurse")
def recurse(lowering: Lowering, op: ir.Op) -> list[Operand]:
    out, stack, arguments = lowering.out, lowering.stacks[op.target], lowering.operands(op)
    stack.resumptions.append(out.label("resume"))
    out.do(f"store i32 {len(stack.resumptions)}, {_move(lowering, stack, 1)}")
    out.jump(stack.entry, arguments)
    out.begin(stack.resumptions[-1])
    _move(lowering, stack, -1)
    return list(stack.unwinding.phis)


@rules("unwind")
def _unwind(lowering: Lowering, op: ir.Op) -> None:
    lowering.out.jump(lowering.stacks[op.target].unwinding, lowering.operands(op))
