"""Lowers inline PTX."""

from oxide import ir
from oxide.codegen.llvm import writer
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx import workarounds
from oxide.codegen.ptx.lowering import PtxLowering
from oxide.codegen.ptx.user_templates import marker
from oxide.codegen.target import address_bits

rules = Rules()

REGISTER_CLASSES = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}


def in_register(lowering: PtxLowering, value: ir.Value) -> Operand:
    """`value` as an operand of inline PTX. A shared address has 32 bits, and no register has 8."""
    out, operand = lowering.out, lowering.operand(value)
    if value.type.is_pointer:
        address = out.convert("ptrtoint", operand, "i64")
        return out.convert("trunc", address, f"i{address_bits(value.type)}")
    if operand.type == "i8":
        return out.convert("sext" if value.type.kind == "signed" else "zext", operand, "i16")
    return operand


@rules("target.asm")
def _asm(lowering: PtxLowering, op: ir.Op) -> list[Operand]:
    out, tied, effects = lowering.out, op.attributes.get("tied", 0), op.attributes["effects"]
    arguments = [in_register(lowering, value) for value in op.operands]
    wanted = lowering.types(op.results)
    types = ["i16" if type == "i8" else type for type in wanted]
    # A template may write a result before reading every operand, hence early-clobber (`&`).
    free = len(types) - tied
    constraints = [f"={'&' * (at < free)}{REGISTER_CLASSES[type]}" for at, type in enumerate(types)]
    constraints += [REGISTER_CLASSES[value.type] for value in arguments[: len(arguments) - tied]]
    constraints += [*map(str, range(free, len(types))), *["~{memory}"] * effects]
    text = op.attributes["template"]
    if "legend" in op.attributes:
        text = f"{marker(op, lowering.templates)}\n\t{text}"
    elif op in lowering.analysis(workarounds.wgmma_operand_reuse.apply):
        text += f"\n\t{op.attributes['drain']}"
    if "version" in op.attributes:
        lowering.versions.add(op.attributes["version"])
    template = writer.string_literal(text)
    callee = f'asm {"sideeffect " * effects}{template}, "{",".join(constraints)}"'
    type = "{" + ", ".join(types) + "}" if len(types) > 1 else types[0] if types else "void"
    whole = out.invoke(
        type, callee, arguments, " convergent" if effects else " nounwind memory(none)"
    )
    results = [whole] * len(types)
    if len(types) > 1:
        results = [out.value(type, f"extractvalue {whole}, {at}") for at, type in enumerate(types)]
    return [out.convert("trunc", *pair) for pair in zip(results, wanted, strict=True)]
