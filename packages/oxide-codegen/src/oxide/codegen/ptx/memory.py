"""Lowers a kernel's loads and stores, which may carry a cache hint, and its prefetches."""

from functools import partial

from oxide import ir
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.memory import load, store
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx.lowering import PtxLowering

rules = Rules()

_NO_HINT = "", "", ""
_REGISTER_BYTES = 4
_LOW_BYTE = ".reg .b16 low; and.b16 low, $1, 255; "


class MemoryLowering(PtxLowering):
    """Adds the L2 cache policies that a kernel's hinted accesses share."""

    def module(self) -> str:
        ops = list(self.plan.kernel.body.walk())
        self._moved_from = {op.result: op.operands[0] for op in ops if op.name == "offset"}
        priorities = {op.attributes["cache"][2] for op in ops if "cache" in op.attributes}
        # Made once at the start, since each takes several instructions.
        self.policies = {name: self._policy(name) for name in sorted(priorities - {""})}
        return super().module()

    def _policy(self, priority: str) -> Operand:
        callee = f'asm "createpolicy.fractional.L2::{priority}.b64 $0, 1.0;", "=l"'
        return self.out.invoke("i64", callee, [], " nounwind memory(none)")

    def is_read_only(self, pointer: ir.Value) -> bool:
        """Whether a load may use the non-coherent path (`.nc`), as LLVM's own loads of a read-only
        parameter do. It can then move above stores."""
        while pointer in self._moved_from:
            pointer = self._moved_from[pointer]
        is_declared = isinstance(pointer, ir.Parameter) and pointer.attributes.get("readonly")
        # With programmatic dependent launch, the previous kernel may still be writing it.
        return bool(is_declared) and not self.plan.requirements.early_start


@rules("load")
def _load(lowering: MemoryLowering, op: ir.Op) -> list[Operand]:
    lowering.before_access(op)
    is_hinted = _is_hinted(op, op.results[0].type)
    return load(lowering, op, partial(_read, lowering, op) if is_hinted else None)


@rules("store")
def _store(lowering: MemoryLowering, op: ir.Op) -> None:
    lowering.before_access(op)
    is_hinted = _is_hinted(op, op.operands[1].type)
    store(lowering, op, partial(_write, lowering, op) if is_hinted else None)


def _is_hinted(op: ir.Op, type: ir.Type) -> bool:
    """A misaligned access drops its hint: it is no single instruction, so LLVM must split it."""
    is_global = op.operands[0].type is ir.GLOBAL
    has_hint = "cache" in op.attributes or bool(op.attributes.get("early"))
    return has_hint and is_global and op.attributes["align"] >= type.size


def _read(lowering: MemoryLowering, op: ir.Op, type: str, place: Operand, size: int) -> Operand:
    out, qualifier = lowering.out, op.attributes.get("cache", _NO_HINT)[0]
    if qualifier != ".lu" and lowering.is_read_only(op.operands[0]):
        qualifier = f".nc{qualifier}" if "::" in qualifier else f"{qualifier}.nc"
    # ptxas sinks a plain load to its first use, but not a relaxed one, which L1 serves too.
    opcode = f"ld.global{qualifier}" if "cache" in op.attributes else "ld.relaxed.cta.global"
    count, register, letter = _registers(size)
    suffix, tail, policy = _ending(lowering, op, size, count + 1)
    text = f"{opcode}{suffix} {_list(0, count)}, [${count}]{tail};"
    results = register if count == 1 else "{" + ", ".join([register] * count) + "}"
    constraints = f"={letter}," * count + "l" + ",l" * len(policy)
    whole = lowering.assemble(results, text, constraints, place, *policy)
    if count > 1:
        words = [out.value(register, f"extractvalue {whole}, {at}") for at in range(count)]
        whole = out.vector(words)
    return out.convert("bitcast", out.convert("trunc", whole, "i8") if size == 1 else whole, type)


def _write(lowering: MemoryLowering, op: ir.Op, value: Operand, place: Operand, size: int) -> None:
    out, qualifier = lowering.out, op.attributes["cache"][1]
    count, register, letter = _registers(size)
    if count == 1:
        words = [out.convert("zext" if size == 1 else "bitcast", value, register)]
    else:
        vector = out.convert("bitcast", value, f"<{count} x {register}>")
        words = [out.value(register, f"extractelement {vector}, i32 {at}") for at in range(count)]
    suffix, tail, policy = _ending(lowering, op, size, count + 1)
    # The braces hide the store from the `narrowing_store` workaround, so a byte is masked here.
    mask, sources = ("", _list(1, count)) if size > 1 else (_LOW_BYTE, "low")
    text = f"{{ {mask}st.global{qualifier}{suffix} [$0], {sources}{tail}; }}"
    constraints = "l" + f",{letter}" * count + ",l" * len(policy)
    lowering.assemble("void", text, constraints, place, *words, *policy)


def _registers(size: int) -> tuple[int, str, str]:
    """How many registers hold `size` bytes, their type and their constraint. None has 8 bits."""
    return (size // _REGISTER_BYTES, "i32", "r") if size >= _REGISTER_BYTES else (1, "i16", "h")


def _list(first: int, count: int) -> str:
    names = ", ".join(f"${first + at}" for at in range(count))
    return names if count == 1 else f"{{{names}}}"


def _ending(
    lowering: MemoryLowering, op: ir.Op, size: int, position: int
) -> tuple[str, str, list[Operand]]:
    """The opcode's suffix, and any L2 policy's text and value, as operand number `position`."""
    shape = f".v{size // _REGISTER_BYTES}.b32" if size > _REGISTER_BYTES else f".b{8 * size}"
    if priority := op.attributes.get("cache", _NO_HINT)[2]:
        return f".L2::cache_hint{shape}", f", ${position}", [lowering.policies[priority]]
    return shape, "", []


@rules("gpu.prefetch")
def _prefetch(lowering: MemoryLowering, op: ir.Op) -> None:
    if len(op.operands) == 1:
        text, constraints = f"prefetch.global.{op.attributes['level']} [$0];", "l"
    else:
        text, constraints = "cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r"
    lowering.assemble("void", text, constraints, *lowering.operands(op))
