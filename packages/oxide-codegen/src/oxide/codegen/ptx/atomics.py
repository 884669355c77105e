"""Lowers atomics and fences to PTX directly, which keeps their exact order and scope."""

from oxide import ir
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx.assembly import REGISTER_CLASSES, in_register
from oxide.codegen.ptx.lowering import PtxLowering

rules = Rules()

_SCOPES = {"block": "cta", "cluster": "cluster", "device": "gpu", "system": "sys"}
_MNEMONICS = {"exchange": "exch", "compare_exchange": "cas"}
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_STRONGEST = {"load": "acquire", "store": "release"}


@rules("gpu.fence")
def _fence(lowering: PtxLowering, op: ir.Op) -> None:
    strength = "sc" if op.attributes["order"] == "seq_cst" else "acq_rel"
    lowering.assemble("void", f"fence.{strength}.{_SCOPES[op.attributes['scope']]};", "")


@rules("gpu.atomic")
def _atomic(lowering: PtxLowering, op: ir.Op) -> Operand | None:
    operation, order, used = op.attributes["operation"], op.attributes["order"], lowering.used
    type = (op.results or op.operands)[-1].type
    if order == "seq_cst":
        _fence(lowering, op)
        order = _STRONGEST.get(operation, "acq_rel")
    space = "shared" if op.operands[0].type is ir.SHARED else "global"
    where = f"{order}.{_SCOPES[op.attributes['scope']]}.{space}"
    arguments = [in_register(lowering, value) for value in op.operands]
    inputs = ",".join(REGISTER_CLASSES[argument.type] for argument in arguments)
    if operation == "store":
        lowering.assemble("void", f"st.{where}.b{type.bits} [$0], $1;", inputs, *arguments)
        return None
    if operation in _REDUCTIONS and order in ("relaxed", "release") and op.result not in used:
        text = f"red.{where}.{operation}.{_type_letter(operation, type)}{type.bits} [$0], $1;"
        lowering.assemble("void", text, inputs, *arguments)
        return Operand(lowering.type(type), "poison")
    instruction = f"ld.{where}.b{type.bits}"
    if operation != "load":
        mnemonic = _MNEMONICS.get(operation, operation)
        instruction = f"atom.{where}.{mnemonic}.{_type_letter(operation, type)}{type.bits}"
    values = "".join(f", ${position + 1}" for position in range(1, len(arguments)))
    result = lowering.type(type)
    constraints = f"={REGISTER_CLASSES[result]},{inputs}"
    return lowering.assemble(result, f"{instruction} $0, [$1]{values};", constraints, *arguments)


def _type_letter(operation: str, type: ir.Type) -> str:
    if operation == "add":
        return "f" if type.is_float else "u"
    if operation in ("min", "max"):
        return "s" if type.kind == "signed" else "u"
    return "b"
