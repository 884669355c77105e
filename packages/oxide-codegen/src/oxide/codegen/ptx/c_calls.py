"""Calls in the convention of CUDA C++."""

from oxide import ir
from oxide.codegen.llvm import spelling
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.writer import Operand

rules = Rules()


def c_type(type: ir.Type) -> str:
    """A pointer is generic, and a narrow float is a struct, as `__half` is."""
    if type.is_pointer:
        return "ptr"
    plain = spelling.scalar_type(type)
    return f"{{{plain}}}" if type.is_narrow_float else plain


def extension(type: ir.Type) -> str:
    """The attribute by which an integer of under 32 bits fills its 32."""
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
    # It may hold a barrier or a shuffle, and need not be the C library's function of that name.
    out.globals[f"extern {symbol}"] = (
        f'declare {result} @"{symbol}"({", ".join(parameters)}) convergent nobuiltin nounwind'
    )
    names = [to_c(lowering, value).name for value in op.operands]
    given = out.invoke(result, f'@"{symbol}"', list(map(Operand, parameters, names)))
    if not op.results:
        return None
    return from_c(lowering, Operand(c_type(op.result.type), given.name), op.result.type)
