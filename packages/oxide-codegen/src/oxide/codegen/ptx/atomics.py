"""Lowers atomics and fences to PTX directly, which keeps their exact order and scope."""

from oxide import ir
from oxide.codegen.llvm.atomic_loops import update_in_loop
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx import workarounds
from oxide.codegen.ptx.assembly import REGISTER_CLASSES, in_register
from oxide.codegen.ptx.lowering import PtxLowering
from oxide.ir.dialects.gpu import ATOMIC_EXTREMES

rules = Rules()

_SCOPES = {"block": "cta", "cluster": "cluster", "device": "gpu", "system": "sys"}
_SPACES = {ir.GLOBAL: "global", ir.SHARED: "shared", ir.CLUSTER: "shared::cluster"}
_MNEMONICS = {"exchange": "exch", "compare_exchange": "cas"}
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor", "inc", "dec")
_STRONGEST = {"load": "acquire", "store": "release"}
_FIRST_WITH_BF16_ADD = (9, 0)


@rules("gpu.add_ftz")
def _add_ftz(lowering: PtxLowering, op: ir.Op) -> Operand:
    return lowering.out.call("float", "llvm.nvvm.add.rn.ftz.f", *lowering.operands(op))


@rules("gpu.fence")
def _fence(lowering: PtxLowering, op: ir.Op) -> None:
    strength = "sc" if op.attributes["order"] == "seq_cst" else "acq_rel"
    lowering.assemble("void", f"fence.{strength}.{_SCOPES[op.attributes['scope']]};", "")


@rules("gpu.atomic")
def _atomic(lowering: PtxLowering, op: ir.Op) -> Operand | None:
    operation, order = op.attributes["operation"], op.attributes["order"]
    type = (op.results or op.operands)[-1].type
    if order == "seq_cst":
        _fence(lowering, op)
        order = _STRONGEST.get(operation, "acq_rel")
    lowering.before_access(op)
    where = f"{_SCOPES[op.attributes['scope']]}.{_SPACES[op.operands[0].type]}"
    arguments = [in_register(lowering, value) for value in op.operands]

    def issue(instruction: str, result: str, address: Operand, *values: Operand) -> Operand:
        gives = int(result != "void")
        fields = ["$0"] * gives + [f"[${gives}]"]
        fields += [f"${gives + 1 + position}" for position in range(len(values))]
        classes = [f"={REGISTER_CLASSES[result]}"] if gives else []
        classes += [REGISTER_CLASSES[value.type] for value in (address, *values)]
        text = f"{instruction} {', '.join(fields)};"
        return lowering.assemble(result, text, ",".join(classes), address, *values)

    if operation == "store":
        issue(f"st.{order}.{where}.b{type.bits}", "void", *arguments)
        return None
    if operation == "load":
        return issue(f"ld.{order}.{where}.b{type.bits}", lowering.type(type), *arguments)
    if _needs_loop(lowering, op, type):
        bits, swap = f"i{type.bits}", f"atom.{order}.{where}.cas.b{type.bits}"
        first = issue(f"ld.relaxed.{where}.b{type.bits}", bits, arguments[0])
        return update_in_loop(
            lowering, op, first, lambda old, new: issue(swap, bits, arguments[0], old, new)
        )
    update = (
        f"{order}.{where}.{_MNEMONICS.get(operation, operation)}.{_atomic_type(operation, type)}"
    )
    is_unused = op.result not in lowering.analysis(_used_values)
    if operation in _REDUCTIONS and order in ("relaxed", "release") and is_unused:
        issue(f"red.{update}", "void", *arguments)
        return Operand(lowering.type(type), "poison")
    return issue(f"atom.{update}", lowering.type(type), *arguments)


def _used_values(kernel: ir.Kernel) -> set[ir.Value]:
    return {value for op in kernel.body.walk() for value in op.operands}


def _needs_loop(lowering: PtxLowering, op: ir.Op, type: ir.Type) -> bool:
    operation = op.attributes["operation"]
    if op in lowering.analysis(workarounds.remote_64_bit_atomic.apply):
        return True
    if operation == "add":
        chip = lowering.plan.target.architecture
        return type is ir.BF16 and chip.capability < _FIRST_WITH_BF16_ADD
    if operation == "exchange":
        return type.is_narrow_float
    if operation in ("inc", "dec"):
        return type is ir.U64
    return type.is_float and operation in ATOMIC_EXTREMES


def _atomic_type(operation: str, type: ir.Type) -> str:
    if operation == "add" and type.is_float:
        return "noftz." * type.is_narrow_float + type.name
    if operation in ("add", "min", "max", "inc", "dec"):
        return f"{'s' if type.kind == 'signed' and operation != 'add' else 'u'}{type.bits}"
    return f"b{type.bits}"
