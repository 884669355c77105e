"""A kernel as an NVPTX function: its signature and its maths."""

import functools
import string
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import ClassVar

from oxide import ir
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand, literal
from oxide.codegen.ptx import fp8
from oxide.codegen.ptx.faults import FAULT_FLAG, FaultLowering
from oxide.codegen.ptx.line_table import LineTable
from oxide.codegen.ptx.user_templates import Template, templates

_NATIVE_FLOATS = {ir.F16: "half", ir.BF16: "bfloat"}
_JOIN_BYTES = (
    'asm "{ .reg .b32 low, high; mov.b32 low, {$1, $2}; mov.b32 high, {$3, $4};'
    ' prmt.b32 $0, low, high, 0x6420; }", "=r,h,h,h,h"'
)
_FAST_FUNCTIONS = ("exp", "log", "log2", "log10", "sin", "cos", "tan")


@functools.cache
def _power_template() -> string.Template:
    return string.Template(resources.files(__package__).joinpath("power.ll").read_text())


class PtxLowering(FaultLowering):
    """What the rules for the GPU share."""

    address_spaces: ClassVar[Mapping[ir.Type, int]] = {
        ir.GLOBAL: 1,
        ir.SHARED: 3,
        ir.CONSTANT: 4,
        ir.CLUSTER: 7,
    }
    has_vector_memory = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.libdevice_calls: set[str] = set()
        self.versions: set[tuple[int, int]] = set()
        """The PTX versions that its assembly needs."""
        self.lines = LineTable(self.out.globals, plan.kernel)

    def mark(self, location: ir.Location) -> str:
        return self.lines.mark(location)

    @functools.cached_property
    def templates(self) -> list[Template]:
        return templates(self.plan.kernel)

    def module(self) -> str:
        """The text of the whole module."""
        parameters = [
            f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{position}'
            for position in self.plan.tensor_maps.values()
        ]
        parameters += [str(FAULT_FLAG), *map(self._parameter, self.plan.kernel.parameters)]
        self.region(self.plan.kernel.body)
        self.finish_faults()
        head = f"define ptx_kernel void @{self.plan.symbol}({', '.join(parameters)})"
        function = f"{head} {self._attributes()}{self.lines.function} {{\n{self.out.body()}\n}}"
        return "\n".join([*self.out.globals.values(), function])

    def _parameter(self, parameter: ir.Parameter) -> str:
        out, facts = self.out, parameter.attributes
        attributes = [f"align {facts['align']}"] if "align" in facts else []
        attributes += [name for name in ("noalias", "readonly") if facts.get(name)]
        if parameter.type is ir.BOOL:
            given = out.fresh("i8")
            value = out.binary("icmp ne", given, 0)
        elif "range" in facts and ir.I32.holds(facts["range"][1]):
            # The parameter keeps its 8 bytes, but ptxas then knows that only the low 4 are read.
            given = out.fresh("<2 x i32>")
            low = out.value("i32", f"extractelement {given}, i32 0")
            value = out.convert("zext nneg", low, "i64")
        else:
            value = given = out.fresh(self.type(parameter.type))
        if "multiple_of" in facts:
            remainder = out.binary("and", value, facts["multiple_of"] - 1)
            out.call("void", "llvm.assume", out.binary("icmp eq", remainder, 0))
        self.values[parameter] = value
        return " ".join([given.type, *attributes, given.name])

    def _attributes(self) -> str:
        options = self.plan.kernel.attributes
        attributes = ["convergent", "nounwind"]
        if options.get("block"):
            attributes.append(f'"nvvm.reqntid"="{",".join(map(str, options["block"]))}"')
        if options.get("min_blocks"):
            attributes.append(f'"nvvm.minctasm"="{options["min_blocks"]}"')
        return " ".join(attributes)

    def vector(self, values: Sequence[Operand]) -> Operand:
        """Pack computed bytes with `prmt`, since LLVM spends an instruction to extend each one.
        Constants, and bytes that came out of a vector, are left to LLVM, which may not need to pack
        them."""
        out = self.out
        is_computed = all(v.name.startswith("%") and v not in out.elements for v in values)
        if values[0].type != "i8" or len(values) % 4 or not is_computed:
            return super().vector(values)
        words = [
            out.invoke("i32", _JOIN_BYTES, values[at : at + 4], " nounwind memory(none)")
            for at in range(0, len(values), 4)
        ]
        return out.convert("bitcast", out.vector(words), f"<{len(values)} x i8>")

    def widen(self, bits: Operand, type: ir.Type) -> Operand:
        if type not in _NATIVE_FLOATS:
            return super().widen(bits, type)
        native = self.out.convert("bitcast", bits, _NATIVE_FLOATS[type])
        return self.out.convert("fpext", native, "float")

    def widen_result(self, op: ir.Op, bits: Operand) -> Operand:
        type = op.operands[0].type
        any_nan = (
            type in fp8.NAMES
            and op.result.type is ir.F32
            and op.result not in self.analysis(fp8.values_with_observable_nan)
        )
        if any_nan and (type is ir.F8E5M2 or self._converts_fp8(bits)):
            return fp8.widen_to_any_nan(self.out, bits, type)
        return self.widen(bits, type)

    def _converts_fp8(self, value: Operand) -> bool:
        """Whether to use the chip's instruction, which LLVM cannot fold for a constant."""
        version = fp8.version(self.plan.target)
        if version is None or not value.name.startswith("%"):
            return False
        self.versions.add(version)
        return True

    def narrow(self, value: Operand, type: ir.Type) -> Operand:
        if type in fp8.NAMES and self._converts_fp8(value):
            return fp8.narrow(self.out, value, type)
        if type not in _NATIVE_FLOATS:
            return super().narrow(value, type)
        native = self.out.convert("fptrunc", value, _NATIVE_FLOATS[type])
        return self.out.convert("bitcast", native, "i16")

    def saturate(
        self, value: Operand, source: ir.Type, result: ir.Type, may_be_nan: bool
    ) -> Operand:
        """The instruction saturates by itself, which LLVM does not know."""
        if result.bits < 32:
            return super().saturate(value, source, result, may_be_nan)
        out, type = self.out, self.type(result)
        name = {ir.I32: "i", ir.U32: "ui", ir.I64: "ll", ir.U64: "ull"}[result]
        converted = out.call(type, f"llvm.nvvm.{value.type[0]}2{name}.rz", value)
        if not may_be_nan:
            return converted
        return out.select(out.binary("fcmp ord", value, value), converted, Operand(type, "0"))

    def math(self, function: str, type: ir.Type, arguments: Sequence[Operand]) -> Operand:
        if (function, type) == ("exp2", ir.F32) and self.plan.kernel.attributes.get("fast_math"):
            # One instruction, where a subnormal result would take three more.
            return self.out.call("float", "llvm.nvvm.ex2.approx.ftz.f", *arguments)
        fast = self.plan.kernel.attributes.get("fast_math") and function in _FAST_FUNCTIONS
        name = f"__nv_{'fast_' * bool(fast)}{function}f" if type is ir.F32 else f"__nv_{function}"
        self.libdevice_calls.add(name)
        if function != "pow" or self.plan.kernel.attributes.get("fast_math"):
            return self.out.call(self.type(type), name, *arguments)
        llvm_type, reach = self.type(type), 2.0 ** (100 if type is ir.F32 else 960)
        self.out.declare(llvm_type, name, [llvm_type] * 2)
        self.out.globals[f"power of {type}"] = _power_template().substitute(
            type=llvm_type,
            suffix=type.name,
            library=name,
            tiny=literal(type, 1 / reach),
            huge=literal(type, reach),
        )
        return self.out.invoke(llvm_type, f"@oxide.pow.{type}", arguments)
