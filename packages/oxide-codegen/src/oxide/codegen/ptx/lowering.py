"""A kernel as an NVPTX function: its signature, its maths and its faults."""

import functools
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import ClassVar

from oxide import ir
from oxide.codegen.llvm.checks import field_offset, reported
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.spelling import number
from oxide.codegen.llvm.writer import Operand
from oxide.ir.dialects import DEFINITIONS

_NATIVE_FLOATS = {ir.F16: "half", ir.BF16: "bfloat"}
_FAST_FUNCTIONS = ("exp", "log", "log2", "log10", "sin", "cos", "tan")
_POLLS_PER_FAULT_CHECK = 256

CLAIM = Operand("ptr addrspace(1)", "%claim")


@functools.cache
def _power_template() -> Template:
    return Template(resources.files(__package__).joinpath("power.ll").read_text())


class PtxLowering(Lowering):
    """What the rules for the GPU share."""

    address_spaces: ClassVar[Mapping[ir.Type, int]] = {ir.GLOBAL: 1, ir.SHARED: 3}
    has_vector_memory = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.libdevice_calls: set[str] = set()
        self._poll_counts: dict[ir.Op, Operand] = {}
        counts = [len(reported(op)) for op in plan.sites if DEFINITIONS[op.name].faults]
        self._fatal = self.out.merge("fault", ["i32", *["i64"] * max(counts, default=0)])

    def module(self) -> str:
        """The text of the whole module."""
        parameters = [
            f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{position}'
            for position in self.plan.tensor_maps.values()
        ]
        parameters += [str(CLAIM), *map(self._parameter, self.plan.kernel.parameters)]
        self.region(self.plan.kernel.body)
        self.out.begin(self._fatal)
        self._record(self._fatal.phis[0], self._fatal.phis[1:])
        self.end_thread()
        head = f"define ptx_kernel void @{self.plan.symbol}({', '.join(parameters)})"
        function = f"{head} {self._attributes()} {{\n{self.out.body()}\n}}"
        return "\n".join([*self.out.globals.values(), function])

    def _parameter(self, parameter: ir.Parameter) -> str:
        facts = parameter.attributes
        value = self.out.fresh("i8" if parameter.type is ir.BOOL else self.type(parameter.type))
        is_flag = parameter.type is ir.BOOL
        self.values[parameter] = self.out.binary("icmp ne", value, 0) if is_flag else value
        if "multiple_of" in facts:
            self.values[parameter] = self.out.binary("and", value, -facts["multiple_of"])
        attributes = [f"align {facts['align']}"] if "align" in facts else []
        attributes += [name for name in ("noalias", "readonly") if facts.get(name)]
        if facts.get("length"):
            attributes.append("range(i64 0, 9223372036854775807)")
        return " ".join([value.type, *attributes, value.name])

    def _attributes(self) -> str:
        options = self.plan.kernel.attributes
        attributes = ["convergent", "nounwind"]
        if options.get("block"):
            attributes.append(f'"nvvm.reqntid"="{",".join(map(str, options["block"]))}"')
        if options.get("min_blocks"):
            attributes.append(f'"nvvm.minctasm"="{options["min_blocks"]}"')
        return " ".join(attributes)

    def special_register(self, name: str) -> Operand:
        return self.out.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def assemble(self, type: str, text: str, constraints: str, *arguments: Operand) -> Operand:
        """PTX that reads or writes memory, and so stays where it is."""
        callee = f'asm sideeffect "{text}", "{",".join(filter(None, [constraints, "~{memory}"]))}"'
        return self.out.invoke(type, callee, arguments)

    def widen(self, bits: Operand, type: ir.Type) -> Operand:
        if type not in _NATIVE_FLOATS:
            return super().widen(bits, type)
        native = self.out.convert("bitcast", bits, _NATIVE_FLOATS[type])
        return self.out.convert("fpext", native, "float")

    def narrow(self, value: Operand, type: ir.Type) -> Operand:
        if type not in _NATIVE_FLOATS:
            return super().narrow(value, type)
        native = self.out.convert("fptrunc", value, _NATIVE_FLOATS[type])
        return self.out.convert("bitcast", native, "i16")

    def math(self, function: str, type: ir.Type, arguments: Sequence[Operand]) -> Operand:
        fast = self.plan.kernel.attributes.get("fast_math") and function in _FAST_FUNCTIONS
        name = f"__nv_{'fast_' * bool(fast)}{function}f" if type is ir.F32 else f"__nv_{function}"
        self.libdevice_calls.add(name)
        if function != "pow" or self.plan.kernel.attributes.get("fast_math"):
            return self.out.call(self.type(type), name, *arguments)
        spelled, reach = self.type(type), 2.0 ** (100 if type is ir.F32 else 960)
        self.out.declare(spelled, name, [spelled] * 2)
        self.out.globals[f"power of {type}"] = _power_template().substitute(
            type=spelled,
            suffix=type.name,
            library=name,
            tiny=number(type, 1 / reach),
            huge=number(type, reach),
        )
        return self.out.invoke(spelled, f"@oxide.pow.{type}", arguments)

    def end_thread(self) -> None:
        self.out.end("ret void")

    def fault(self, op: ir.Op, values: Sequence[Operand]) -> None:
        site = Operand("i32", str(self.plan.sites[op]))
        if op in self.plan.going_on:
            # Inline, since any call makes the assembler serialise wgmma instructions.
            self._record(site, values)
        else:
            unused = [Operand("i64", "0")] * (len(self._fatal.phis) - 1 - len(values))
            self.out.jump(self._fatal, [site, *values, *unused])

    def _record(self, site: Operand, values: Sequence[Operand]) -> None:
        out = self.out
        end = out.merge("recorded")
        earlier = self.assemble("i32", "atom.global.exch.b32 $0, [$1], 1;", "=r,l", CLAIM)
        late = out.branch(out.binary("icmp eq", earlier, 0))
        place = out.offset(CLAIM, field_offset("record"))
        record = out.value(CLAIM.type, f"load {CLAIM.type}, {place}, align 8")
        fields = {
            "site": [site],
            "key": [Operand("i64", str(self.plan.key))],
            "block": [self.special_register(f"ctaid.{axis}") for axis in "xyz"],
            "thread": [self.special_register(f"tid.{axis}") for axis in "xyz"],
            "values": values,
            "ready": [Operand("i32", "1")],
        }
        for name, words in fields.items():
            if name == "ready":
                self.assemble("void", "fence.sc.sys;", "")
            for position, word in enumerate(words):
                place = out.offset(record, field_offset(name) + position * int(word.type[1:]) // 8)
                out.do(f"store volatile {word}, {place}")
        out.jump(end)
        out.begin(late)
        out.jump(end)
        out.begin(end)

    def begin_polling(self, loop: ir.Op) -> None:
        self._poll_counts[loop] = self.out.alloca(4, 4)
        self.out.do(f"store i32 0, {self._poll_counts[loop]}")

    def poll(self, loop: ir.Op, before: Sequence[Operand], after: Sequence[Operand]) -> None:
        """Now and then, give up if a thread has failed: it may be the one being waited for."""
        out, counter = self.out, self._poll_counts[loop]
        end = out.merge("polled")
        count = out.binary("add", out.value("i32", f"load i32, {counter}"), 1)
        out.do(f"store {count}, {counter}")
        phase = out.binary("and", count, _POLLS_PER_FAULT_CHECK - 1)
        due = out.branch(out.binary("icmp ne", phase, 0), likely=True)
        out.jump(end)
        out.begin(due)
        claimed = out.value("i32", f"load volatile i32, {CLAIM}")
        failed = out.branch(out.binary("icmp eq", claimed, 0), likely=True)
        out.jump(end)
        out.begin(failed)
        self.end_thread()
        out.begin(end)
