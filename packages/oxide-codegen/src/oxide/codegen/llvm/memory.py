"""Lowers pointers, loads and stores."""

from oxide import ir
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.writer import Operand

rules = Rules()


@rules("local")
def _local(lowering: Lowering, op: ir.Op) -> Operand:
    if op in lowering.frame_memory:
        return lowering.in_frame(*lowering.frame_memory[op])
    return lowering.out.alloca(op.attributes["bytes"], op.attributes["align"])


@rules("offset")
def _offset(lowering: Lowering, op: ir.Op) -> Operand:
    product = lowering.products.get(op.operands[1])
    if product is None:
        return lowering.out.offset(*lowering.operands(op))
    # Only in this form does LLVM move the constant of `a[i + 1]` into the instruction.
    pointer, count = lowering.operand(op.operands[0]), lowering.operand(product[0])
    return lowering.out.value(
        pointer.type, f"getelementptr [{product[1]} x i8], {pointer}, {count}"
    )


def _pieces(lowering: Lowering, op: ir.Op, type: ir.Type, count: int) -> list[tuple[str, int]]:
    """Split an access into those that the machine makes: the text after each one's type, and how
    many values it moves. Local memory stays scalar, so that LLVM can keep it in registers."""
    pointer, align = lowering.operand(op.operands[0]), op.attributes["align"]
    vectors = lowering.has_vector_memory and op.operands[0].type is not ir.LOCAL
    width = min(max(align // type.size, 1), count & -count) if vectors else 1
    size = width * type.size
    places = [
        pointer,
        *(lowering.out.offset(pointer, at * size) for at in range(1, count // width)),
    ]
    return [(f"{place}, align {min(align, size)}", width) for place in places]


@rules("load")
def _load(lowering: Lowering, op: ir.Op) -> list[Operand]:
    out, type = lowering.out, op.results[0].type
    element = "i8" if type is ir.BOOL else lowering.type(type)
    values = []
    for place, width in _pieces(lowering, op, type, len(op.results)):
        if width == 1:
            values.append(out.value(element, f"load {element}, {place}"))
            continue
        vector = out.value(f"<{width} x {element}>", f"load <{width} x {element}>, {place}")
        # Without this, LLVM splits the load wherever only some elements are used at once.
        vector = out.value(vector.type, f"freeze {vector}")
        values += [out.value(element, f"extractelement {vector}, i32 {at}") for at in range(width)]
    return [out.binary("icmp ne", value, 0) for value in values] if type is ir.BOOL else values


@rules("store")
def _store(lowering: Lowering, op: ir.Op) -> None:
    out, type, values = lowering.out, op.operands[1].type, lowering.operands(op)[1:]
    if type is ir.BOOL:
        values = [out.convert("zext", value, "i8") for value in values]
    remaining = iter(values)
    for place, width in _pieces(lowering, op, type, len(values)):
        whole = (
            next(remaining) if width == 1 else Operand(f"<{width} x {values[0].type}>", "poison")
        )
        for at in range(width if width > 1 else 0):
            whole = out.value(whole.type, f"insertelement {whole}, {next(remaining)}, i32 {at}")
        out.do(f"store {whole}, {place}")
