"""Keeps the narrow elements of a vector load in their 32-bit words where paths meet.

To unpack them on the load's own path would wait for the load there, before the next could start.
"""

from collections import defaultdict
from collections.abc import Sequence

from oxide import ir
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.writer import Operand

REGISTER_BYTES = 4

PackedRegister = dict[int, int]
"""The position among a scope's results of what each lane of one word holds."""


def packed_registers(kernel: ir.Kernel) -> dict[ir.Op, list[PackedRegister]]:
    """The words of each scope that some path leaves with narrow elements of a vector load."""
    # The load or scope that gives a value, which of its words that is in, and the lane there.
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
    """How one scope's results cross to its end: the words first, and then all that is in none."""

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
