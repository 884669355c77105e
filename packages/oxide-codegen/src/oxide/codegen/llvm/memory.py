"""Lowers pointers, loads and stores."""

from collections.abc import Callable

from oxide import ir
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.writer import Operand
from oxide.ir.dialects.core import TABLE_ALIGN

rules = Rules()

Read = Callable[[str, Operand, int], Operand]
"""Loads a value of an LLVM type from an address with an alignment."""
Write = Callable[[Operand, Operand, int], None]
"""Stores a value at an address with an alignment."""


@rules("local")
def _local(lowering: Lowering, op: ir.Op) -> Operand:
    if op in lowering.frame_memory:
        return lowering.in_frame(*lowering.frame_memory[op])
    return lowering.local_memory(op.attributes["bytes"], op.attributes["align"])


@rules("offset")
def _offset(lowering: Lowering, op: ir.Op) -> Operand:
    product = lowering.scaled_indices.get(op.operands[1])
    if product is None:
        return lowering.out.offset(*lowering.operands(op))
    # Only from a typed GEP does LLVM fold the constant of `a[i + 1]` into the addressing mode.
    pointer, count = lowering.operand(op.operands[0]), lowering.operand(product[0])
    return lowering.out.value(
        pointer.type, f"getelementptr [{product[1]} x i8], {pointer}, {count}"
    )


def _pieces(
    lowering: Lowering, op: ir.Op, type: ir.Type, count: int
) -> list[tuple[Operand, int, int]]:
    """Split an access into machine accesses: the address, alignment and vector width of each. Local
    memory stays scalar, so that LLVM can promote it to registers."""
    pointer, align = lowering.operand(op.operands[0]), op.attributes["align"]
    vectors = lowering.has_vector_memory and op.operands[0].type is not ir.LOCAL
    width = min(max(align // type.size, 1), count & -count) if vectors else 1
    size = width * type.size
    places = [
        pointer,
        *(lowering.out.offset(pointer, at * size) for at in range(1, count // width)),
    ]
    return [(place, align if count == 1 else min(align, size), width) for place in places]


def load(lowering: Lowering, op: ir.Op, read: Read | None = None) -> list[Operand]:
    out, type = lowering.out, op.results[0].type
    element = "i8" if type is ir.BOOL else lowering.type(type)
    values = []
    for place, align, width in _pieces(lowering, op, type, len(op.results)):
        llvm_type = element if width == 1 else f"<{width} x {element}>"
        if read is None:
            whole = out.value(llvm_type, f"load {llvm_type}, {place}, align {align}")
        else:
            whole = read(llvm_type, place, align)
        if width == 1:
            is_pinned = op.attributes.get("pinned")
            values.append(out.value(llvm_type, f"freeze {whole}") if is_pinned else whole)
            continue
        # Without this, LLVM splits the load wherever only some elements are used at once.
        vector = out.value(llvm_type, f"freeze {whole}")
        values += [out.element(vector, at) for at in range(width)]
    return [lowering.from_memory(value, type) for value in values]


def store(lowering: Lowering, op: ir.Op, write: Write | None = None) -> None:
    out, type, values = lowering.out, op.operands[1].type, lowering.operands(op)[1:]
    if type is ir.BOOL:
        values = [out.convert("zext", value, "i8") for value in values]
    for place, align, width in _pieces(lowering, op, type, len(values)):
        whole, values = lowering.vector(values[:width]), values[width:]
        if write is None:
            out.do(f"store {whole}, {place}, align {align}")
        else:
            write(whole, place, align)


rules.update(load=load, store=store)


@rules("table_word")
def _table_word(lowering: Lowering, op: ir.Op) -> Operand:
    out, (table, row, count, stride) = lowering.out, lowering.operands(op)
    row = out.select(out.binary("icmp ult", row, count), row, Operand("i64", "0"))
    place = out.offset(out.offset(table, out.binary("mul", row, stride)), 8 * op.attributes["word"])
    return out.value("i64", f"load i64, {place}, align 8")


@rules("constant_table")
def _constant_table(lowering: Lowering, op: ir.Op) -> Operand:
    number = op.attributes["number"]
    pointer = Operand(lowering.type(ir.CONSTANT), f"@table{number}")
    if pointer.name not in lowering.out.globals:
        data = bytes.fromhex(lowering.plan.kernel.attributes["tables"][number])
        text = "\\" + data.hex("\\")
        lowering.out.globals[pointer.name] = (
            f"{pointer.name} = internal{pointer.type.removeprefix('ptr')}"
            f' constant [{len(data)} x i8] c"{text}", align {TABLE_ALIGN}'
        )
    return pointer
