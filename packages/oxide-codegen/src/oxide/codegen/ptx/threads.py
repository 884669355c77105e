"""Lowers positions, shared memory, barriers, sleep and clocks for the GPU."""

from oxide import ir
from oxide.codegen.llvm.lowering import Rules
from oxide.codegen.llvm.plan import tensor_map_identity
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx.assembly import in_register
from oxide.codegen.ptx.faults import FAULT_FLAG
from oxide.codegen.ptx.lowering import PtxLowering
from oxide.runtime.abi.fault_record import offset_of

rules = Rules()

_REGISTERS = {"thread_idx": "tid", "block_idx": "ctaid", "block_dim": "ntid", "grid_dim": "nctaid"}
_ALL_LANES = Operand("i32", "-1")


@rules("gpu.position")
def _position(lowering: PtxLowering, op: ir.Op) -> Operand:
    register = f"{_REGISTERS[op.attributes['name']]}.{'xyz'[op.attributes['axis']]}"
    return lowering.out.convert("zext", lowering.special_register(register), "i64")


@rules("gpu.logical_position")
def _logical_position(lowering: PtxLowering, op: ir.Op) -> None:
    words = [lowering.out.convert("trunc", word, "i32") for word in lowering.operands(op)]
    lowering.set_logical_position(words)


def _shared_at(lowering: PtxLowering, offset: int) -> Operand:
    """All shared memory is dynamic, since static allocations stop at 48 KB."""
    lowering.out.globals["shared"] = (
        f"@shared = external addrspace(3) global [0 x i8], align {lowering.plan.shared.align}"
    )
    return lowering.out.offset(Operand(lowering.type(ir.SHARED), "@shared"), offset)


@rules("gpu.shared")
def _shared(lowering: PtxLowering, op: ir.Op) -> Operand:
    return _shared_at(lowering, lowering.plan.shared.offsets[op])


@rules("gpu.dynamic_shared")
def _dynamic_shared(lowering: PtxLowering, op: ir.Op) -> list[Operand]:
    out, start = lowering.out, lowering.plan.shared.size
    total = out.convert("zext", lowering.special_register("dynamic_smem_size"), "i64")
    return [_shared_at(lowering, start), out.binary("sub", total, start)]


@rules("gpu.cluster_pointer")
def _cluster_pointer(lowering: PtxLowering, op: ir.Op) -> Operand:
    pointer, rank, _ = lowering.operands(op)
    rank = lowering.out.convert("trunc", rank, "i32")
    return lowering.out.call(
        lowering.type(ir.CLUSTER), "llvm.nvvm.mapa.shared.cluster", pointer, rank
    )


@rules("address")
def _address(lowering: PtxLowering, op: ir.Op) -> Operand:
    return lowering.out.convert("ptrtoint", lowering.operand(op.operands[0]), "i64")


@rules("gpu.barrier")
def _barrier(lowering: PtxLowering, op: ir.Op) -> Operand | None:
    # Without `.aligned`, the threads of a warp may have taken different paths to get here.
    out, number = lowering.out, Operand("i32", "0")
    if not op.operands:
        aligned = ".aligned" if op.attributes.get("aligned") else ""
        out.call("void", f"llvm.nvvm.barrier.cta.sync{aligned}.all", number)
        return None
    count = out.call("i32", "llvm.nvvm.barrier.cta.red.popc.all", number, *lowering.operands(op))
    return out.convert("zext", count, "i64")


@rules("gpu.ballot")
def _ballot(lowering: PtxLowering, op: ir.Op) -> Operand:
    out = lowering.out
    out.call("void", "llvm.nvvm.bar.warp.sync", _ALL_LANES)
    return out.call("i32", "llvm.nvvm.vote.ballot.sync", _ALL_LANES, *lowering.operands(op))


@rules("gpu.shuffle_down")
def _shuffle_down(lowering: PtxLowering, op: ir.Op) -> Operand:
    distance, last_lane = Operand("i32", str(op.attributes["distance"])), Operand("i32", "31")
    arguments = _ALL_LANES, *lowering.operands(op), distance, last_lane
    return lowering.out.call("i32", "llvm.nvvm.shfl.sync.down.i32", *arguments)


@rules("gpu.cluster_barrier")
def _cluster_barrier(lowering: PtxLowering, op: ir.Op) -> Operand:
    return lowering.cluster_barrier.perform(op.attributes["part"])


@rules("gpu.mbarrier_wait")
def _mbarrier_wait(lowering: PtxLowering, op: ir.Op) -> None:
    test = "try_wait" if "tma" in lowering.plan.target.architecture.features else "test_wait"
    barrier, parity = (in_register(lowering, value) for value in op.operands)
    name = f"mbarrier.{test}.parity{'.acquire.cluster' * (op.attributes['scope'] == 'cluster')}"
    lowering.wait_until(op, f"{name}.shared.b64 over, [$1], $2;", barrier, parity)


@rules("gpu.grid_barrier")
def _grid_barrier(lowering: PtxLowering, op: ir.Op) -> Operand:
    return lowering.out.offset(FAULT_FLAG, offset_of("grid_barrier"))


@rules("gpu.tensor_map")
def _tensor_map(lowering: PtxLowering, op: ir.Op) -> Operand:
    return Operand("ptr", f"%map{lowering.plan.tensor_maps[tensor_map_identity(op)]}")


@rules("gpu.sleep")
def _sleep(lowering: PtxLowering, op: ir.Op) -> None:
    lowering.assemble("void", "nanosleep.u32 $0;", "r", *lowering.operands(op))


@rules("gpu.clock")
def _clock(lowering: PtxLowering, op: ir.Op) -> Operand:
    return lowering.assemble("i64", f"mov.u64 $0, %{op.attributes['name']};", "=l")
