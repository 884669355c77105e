"""Lowers `gpu` and the scheduler's primitives for the CPU. All atomics and fences are `seq_cst`."""

from oxide import ir
from oxide.codegen.cpu.lowering import CpuLowering
from oxide.codegen.llvm.atomic_loops import flushed_sum, flushes, update_in_loop
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.writer import Operand
from oxide.ir.dialects.gpu import ATOMIC_EXTREMES
from oxide.runtime.abi.fault_record import offset_of

rules = Rules()

_ALL_LANES = Operand("i32", "-1")


@rules("gpu.position")
def _position(lowering: CpuLowering, op: ir.Op) -> Operand:
    axis = Operand("i32", str(op.attributes["axis"]))
    position = lowering.scheduler("i32", op.attributes["name"], axis)
    return lowering.out.convert("zext", position, "i64")


@rules("gpu.logical_position")
def _logical_position(lowering: CpuLowering, op: ir.Op) -> None:
    lowering.begin_logical_thread(op)


@rules("gpu.shared")
def _shared(lowering: CpuLowering, op: ir.Op) -> Operand:
    return lowering.out.offset(
        lowering.scheduler("ptr", "shared"), lowering.plan.shared.offsets[op]
    )


@rules("gpu.dynamic_shared")
def _dynamic_shared(lowering: CpuLowering, op: ir.Op) -> list[Operand]:
    out, start = lowering.out, lowering.plan.shared.size
    size = out.binary("sub", lowering.scheduler("i64", "shared_bytes"), start)
    return [out.offset(lowering.scheduler("ptr", "shared"), start), size]


@rules("address")
def _address(lowering: CpuLowering, op: ir.Op) -> Operand:
    out = lowering.out
    address = out.convert("ptrtoint", lowering.operand(op.operands[0]), "i64")
    if op.operands[0].type is not ir.SHARED:
        return address
    base = out.convert("ptrtoint", lowering.scheduler("ptr", "shared"), "i64")
    return out.binary("sub", address, base)


@rules("target.shared_pointer")
def _shared_pointer(lowering: CpuLowering, op: ir.Op) -> Operand:
    return lowering.out.offset(lowering.scheduler("ptr", "shared"), *lowering.operands(op))


@rules("target.state")
def _state(lowering: CpuLowering, op: ir.Op) -> Operand:
    return lowering.state(op.attributes["name"] or op, op.attributes["bytes"])


@rules("gpu.tensor_map")
def _tensor_map(lowering: CpuLowering, op: ir.Op) -> Operand:
    """The model of TMA reads the array itself."""
    return Operand("ptr", "null")


@rules("gpu.barrier")
def _barrier(lowering: CpuLowering, op: ir.Op) -> Operand | None:
    lowering.scheduler("void", "barrier", *(lowering.operands(op) or [Operand("i1", "false")]))
    lowering.suspend(op)
    return lowering.scheduler("i64", "barrier_count") if op.results else None


@rules("gpu.grid_barrier")
def _grid_barrier(lowering: CpuLowering, op: ir.Op) -> Operand:
    return lowering.out.offset(lowering.fault_flag(), offset_of("grid_barrier"))


@rules("target.wait")
def _wait(lowering: CpuLowering, op: ir.Op) -> None:
    lowering.scheduler("void", "wait", *lowering.operands(op))
    lowering.suspend(op)


@rules("target.rendezvous")
def _rendezvous(lowering: CpuLowering, op: ir.Op) -> list[Operand]:
    return _meet(lowering, op, *lowering.operands(op))


def _meet(lowering: CpuLowering, op: ir.Op, *operands: Operand) -> list[Operand]:
    lowering.scheduler("void", "rendezvous", *operands)
    lowering.suspend(op)
    return [lowering.scheduler("i32", "received"), lowering.scheduler("i32", "ballot")]


@rules("gpu.ballot")
def _ballot(lowering: CpuLowering, op: ir.Op) -> Operand:
    vote = lowering.out.convert("zext", lowering.operand(op.operands[0]), "i32")
    return _meet(lowering, op, _ALL_LANES, vote, Operand("i32", "0"))[1]


@rules("gpu.shuffle_down")
def _shuffle_down(lowering: CpuLowering, op: ir.Op) -> Operand:
    source = lowering.out.binary(
        "add", lowering.scheduler("i32", "lane"), op.attributes["distance"]
    )
    return _meet(lowering, op, _ALL_LANES, *lowering.operands(op), source)[0]


@rules("target.other_block")
def _other_block(lowering: CpuLowering, op: ir.Op) -> Operand:
    return _blocks_further(lowering, *lowering.operands(op))


@rules("gpu.cluster_pointer")
def _cluster_pointer(lowering: CpuLowering, op: ir.Op) -> Operand:
    pointer, rank, own_rank = lowering.operands(op)
    return _blocks_further(lowering, pointer, lowering.out.binary("sub", rank, own_rank))


def _blocks_further(lowering: CpuLowering, pointer: Operand, distance: Operand) -> Operand:
    pitch = lowering.scheduler("i64", "block_pitch")
    return lowering.out.offset(pointer, lowering.out.binary("mul", distance, pitch))


@rules("gpu.prefetch")
def _prefetch(lowering: CpuLowering, op: ir.Op) -> None:
    """The CPU device has no use for the hint."""


@rules("gpu.sleep")
def _sleep(lowering: CpuLowering, op: ir.Op) -> None:
    """An idle loop already yields in each iteration. A second yield would look like deadlock."""
    if op not in lowering.idle:
        lowering.scheduler("void", "yield")
        lowering.suspend(op)


@rules("gpu.clock")
def _clock(lowering: CpuLowering, op: ir.Op) -> Operand:
    """Both clocks are the host's monotonic one, as if a cycle took a nanosecond."""
    # A loop that watches the time may end though no other thread does anything.
    lowering.scheduler("void", "progress", Operand("i1", "true"))
    return lowering.out.invoke("i64", "@oxide.now", [])


@rules("gpu.add_ftz")
def _add_ftz(lowering: CpuLowering, op: ir.Op) -> Operand:
    return lowering.out.convert(
        "bitcast", flushed_sum(lowering.out, *lowering.operands(op)), "float"
    )


@rules("gpu.fence")
def _fence(lowering: CpuLowering, op: ir.Op) -> None:
    lowering.out.do("fence seq_cst")


@rules("gpu.atomic")
def _atomic(lowering: CpuLowering, op: ir.Op) -> list[Operand]:
    out, operation = lowering.out, op.attributes["operation"]
    pointer, *values = lowering.operands(op)
    type = (op.results or op.operands)[-1].type
    llvm_type = lowering.type(type)

    def load() -> Operand:
        return out.value(
            llvm_type, f"load atomic {llvm_type}, {pointer} seq_cst, align {type.size}"
        )

    def bits(value: Operand) -> Operand:
        return out.convert("bitcast", value, f"i{type.bits}")

    def swap(expected: Operand, new: Operand) -> Operand:
        pair = out.value(
            f"{{{new.type}, i1}}", f"cmpxchg {pointer}, {expected}, {new} seq_cst seq_cst"
        )
        return out.value(new.type, f"extractvalue {pair}, 0")

    if operation == "load":
        return [load()]
    if operation == "compare_exchange":
        old = out.convert("bitcast", swap(*map(bits, values)), llvm_type)
    elif _needs_loop(op, type):
        old = update_in_loop(lowering, op, bits(load()), swap)
    else:
        old = out.value(
            llvm_type, f"atomicrmw {_opcode(operation, type)} {pointer}, {values[0]} seq_cst"
        )
    if lowering.plan.polling:
        lowering.note_change(type, old, load())
    return [old] * len(op.results)


def _needs_loop(op: ir.Op, type: ir.Type) -> bool:
    if op.attributes["operation"] == "add":
        return type.is_narrow_float or flushes(op)
    return type.is_float and op.attributes["operation"] in ATOMIC_EXTREMES


def _opcode(operation: str, type: ir.Type) -> str:
    if operation in ("store", "exchange"):
        return "xchg"
    if operation in ("inc", "dec"):
        return f"u{operation}_wrap"
    if operation in ("min", "max") and type.kind == "unsigned":
        return f"u{operation}"
    return "fadd" if type.is_float else operation
