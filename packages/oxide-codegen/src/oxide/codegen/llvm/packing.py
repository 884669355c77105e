"""Keeps the 8- and 16-bit elements of a vector load packed in 32-bit registers across phis.

Unpacking them in the load's own basic block would stall there, before the next load is issued.
"""

from collections import defaultdict
from collections.abc import Sequence

from oxide import ir
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.writer import Operand

REGISTER_BYTES = 4

PackedRegister = dict[int, int]
"""For each element of one 32-bit register, its position among a scope's results."""


def packed_registers(kernel: ir.Kernel) -> dict[ir.Op, list[PackedRegister]]:
    """For each scope, the results that some path to its end loaded together in one register."""
    # For each value: the load or scope that gives it, its register there, and its element.
    places: dict[ir.Value, tuple[ir.Op, int, int]] = {}
    registers: dict[ir.Op, list[PackedRegister]] = defaultdict(list)
    for op in kernel.body.walk():
        if op.name == "load" and _loads_whole_registers(op):
            for position, value in enumerate(op.results):
                places[value] = op, *divmod(position, REGISTER_BYTES // value.type.size)
        elif op.name == "exit" and (scope := op.target):
            found: dict[tuple[ir.Op, int], PackedRegister] = defaultdict(dict)
            for position, value in enumerate(op.operands):
                if value in places and scope.results[position] not in places:
                    source, number, lane = places[value]
                    found[source, number][lane] = position
            for register in found.values():
                for lane, position in register.items():
                    places[scope.results[position]] = scope, len(registers[scope]), lane
                registers[scope].append(register)
    return dict(registers)


def _loads_whole_registers(load: ir.Op) -> bool:
    type = load.results[0].type
    if load.operands[0].type is ir.LOCAL or type.is_pointer or type.size >= REGISTER_BYTES:
        return False
    size = len(load.results) * type.size
    return bool(load.attributes["align"] >= REGISTER_BYTES and size % REGISTER_BYTES == 0)


class Packing:
    """The phis at the end of one scope: first its packed registers, then its other results."""

    def __init__(self, lowering: Lowering, scope: ir.Op) -> None:
        registers = (
            lowering.analysis(packed_registers).get(scope, []) if lowering.has_vector_memory else []
        )
        self._lowering, self._results, self._registers = lowering, scope.results, registers
        packed = {position for register in registers for position in register.values()}
        self._unpacked = [at for at in range(len(scope.results)) if at not in packed]
        self.types = [f"<{count} x {type}>" for count, type in map(self._lanes, registers)]
        self.types += lowering.types([scope.results[position] for position in self._unpacked])

    def pack(self, values: Sequence[Operand]) -> list[Operand]:
        lowering, vectors = self._lowering, []
        for register in self._registers:
            count, type = self._lanes(register)
            lanes = [Operand(type, "poison")] * count
            for lane, position in register.items():
                lanes[lane] = lowering.as_loaded(values[position])
            vectors.append(lowering.vector(lanes))
        return [*vectors, *[values[position] for position in self._unpacked]]

    def unpack(self, phis: Sequence[Operand]) -> list[Operand]:
        lowering = self._lowering
        values = dict(zip(self._unpacked, phis[len(self._registers) :], strict=True))
        for register, vector in zip(self._registers, phis, strict=False):
            for lane, position in register.items():
                element = lowering.out.element(vector, lane)
                values[position] = lowering.from_memory(element, self._results[position].type)
        return [values[position] for position in range(len(values))]

    def _lanes(self, register: PackedRegister) -> tuple[int, str]:
        size = self._results[next(iter(register.values()))].type.size
        return REGISTER_BYTES // size, f"i{8 * size}"
