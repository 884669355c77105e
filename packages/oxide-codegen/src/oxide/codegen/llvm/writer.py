"""Writes LLVM's text: types, literals, and the instructions and basic blocks of one function."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oxide import ir

_FLOATS = {ir.F32: "float", ir.F64: "double"}


def scalar_type(type: ir.Type) -> str:
    """Narrow floats are held as integers, so neither back end needs LLVM to support them."""
    return _FLOATS.get(type) or f"i{type.bits}"


def suffix(type: ir.Type) -> str:
    """The suffix for the type in the name of an overloaded intrinsic."""
    return type.name if type in _FLOATS else f"i{type.bits}"


def literal(type: ir.Type, value: int | float) -> str:
    if type is ir.F32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    if type in _FLOATS:
        return "0x" + struct.pack(">d", value).hex()
    if type is ir.BOOL:
        return "true" if value else "false"
    return str(int(value))


def string_literal(text: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(plain)}"'


class Operand(NamedTuple):
    """An LLVM value. It formats as LLVM writes an argument: `i64 %3`."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass
class Merge:
    """A basic block that several others jump to, each with values for its phis."""

    label: str
    phis: list[Operand]
    incoming: list[tuple[str, Sequence[Operand]]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{self.label}:"]
        for position, phi in enumerate(self.phis):
            edges = ", ".join(f"[{values[position].name}, %{at}]" for at, values in self.incoming)
            how = f"phi {phi.type} {edges}" if edges else f"freeze {phi.type} poison"
            lines.append(f"  {phi.name} = {how}")
        return "\n".join(lines)


class Writer:
    """Appends instructions to the current block."""

    def __init__(self) -> None:
        self.globals: dict[str, str] = {}
        """Declarations and definitions outside the function, by name."""
        self.mark = ""
        """The source position that is attached to each instruction."""
        self.elements: set[Operand] = set()
        """The values that, on some path, were extracted from a vector with no arithmetic since."""
        self._allocas: list[str] = []
        self._lines: list[str | Merge] = []
        self._count = 0
        self._block: str | None = "entry"

    def body(self) -> str:
        self._close()
        return "\n".join(["entry:", *self._allocas, *map(str, self._lines)])

    def fresh(self, type: str) -> Operand:
        self._count += 1
        return Operand(type, f"%v{self._count}")

    def label(self, purpose: str) -> str:
        self._count += 1
        return f"{purpose}{self._count}"

    def do(self, instruction: str) -> None:
        if self._block is None:
            self.begin(self.label("dead"))
        self._lines.append(f"  {instruction}{self.mark}")

    def value(self, type: str, instruction: str) -> Operand:
        result = self.fresh(type)
        self.do(f"{result.name} = {instruction}")
        return result

    def binary(self, opcode: str, left: Operand, right: Operand | int) -> Operand:
        type = "i1" if opcode.startswith(("icmp", "fcmp")) else left.type
        return self.value(
            type, f"{opcode} {left}, {right if isinstance(right, int) else right.name}"
        )

    def convert(self, opcode: str, value: Operand, type: str) -> Operand:
        result = value if value.type == type else self.value(type, f"{opcode} {value} to {type}")
        if opcode in ("trunc", "bitcast") and value in self.elements:
            self.elements.add(result)
        return result

    def select(self, condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
        return self.value(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def vector(self, values: Sequence[Operand]) -> Operand:
        """A vector of `values`, or the only one."""
        if len(values) == 1:
            return values[0]
        whole = Operand(f"<{len(values)} x {values[0].type}>", "poison")
        for at, value in enumerate(values):
            whole = self.value(whole.type, f"insertelement {whole}, {value}, i32 {at}")
        return whole

    def element(self, vector: Operand, at: int) -> Operand:
        result = self.value(vector.type[:-1].split(" x ")[1], f"extractelement {vector}, i32 {at}")
        self.elements.add(result)
        return result

    def offset(self, pointer: Operand, bytes: Operand | int) -> Operand:
        amount = f"i64 {bytes}" if isinstance(bytes, int) else bytes
        return self.value(pointer.type, f"getelementptr i8, {pointer}, {amount}")

    def alloca(self, bytes: int, align: int) -> Operand:
        result = self.fresh("ptr")
        self._allocas.append(f"  {result.name} = alloca [{bytes} x i8], align {align}")
        return result

    def invoke(
        self, type: str, callee: str, arguments: Sequence[Operand], tail: str = ""
    ) -> Operand:
        """Call something that needs no declaration: a defined function, or assembly."""
        instruction = f"call {type} {callee}({', '.join(map(str, arguments))}){tail}"
        if type != "void":
            return self.value(type, instruction)
        self.do(instruction)
        return Operand(type, "")

    def declare(self, type: str, name: str, parameters: Sequence[str]) -> None:
        self.globals.setdefault(name, f"declare {type} @{name}({', '.join(parameters)})")

    def call(self, type: str, name: str, *arguments: Operand) -> Operand:
        """Declare an intrinsic or a library function, and call it."""
        self.declare(type, name, [argument.type for argument in arguments])
        return self.invoke(type, f"@{name}", arguments)

    def merge(self, purpose: str, types: Sequence[str] = ()) -> Merge:
        return Merge(self.label(purpose), [self.fresh(type) for type in types])

    def begin(self, block: str | Merge) -> None:
        self._close()
        if isinstance(block, Merge):
            for _, values in block.incoming:
                pairs = zip(block.phis, values, strict=True)
                self.elements.update(phi for phi, value in pairs if value in self.elements)
        self._lines.append(f"{block}:" if isinstance(block, str) else block)
        self._block = block if isinstance(block, str) else block.label

    def end(self, terminator: str) -> None:
        self.do(terminator)
        self._block = None

    def jump(self, merge: Merge, values: Sequence[Operand] = (), tail: str = "") -> None:
        """Jump to `merge`, unless control cannot reach this point."""
        if self._block is not None:
            merge.incoming.append((self._block, values))
            self.end(f"br label %{merge.label}{tail}")

    def branch(self, condition: Operand, *, likely: bool = False) -> str:
        """Branch, and continue where `condition` is true. Gives the other basic block's label."""
        taken, other = self.label("then"), self.label("else")
        if likely:
            condition = self.call("i1", "llvm.expect.i1", condition, Operand("i1", "true"))
        self.end(f"br {condition}, label %{taken}, label %{other}")
        self.begin(taken)
        return other

    def _close(self) -> None:
        if self._block is not None:
            self.end("unreachable")
