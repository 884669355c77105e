"""What a GPU thread does when it fails, or when another has."""

from collections.abc import Sequence

from oxide import ir
from oxide.codegen.llvm.checks import field_offset, reported
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand
from oxide.ir.dialects import DEFINITIONS

_POLLS_PER_FAULT_CHECK = 256

CLAIM = Operand("ptr addrspace(1)", "%claim")


class FaultLowering(Lowering):
    """The part of the GPU's lowering that reports faults and ends threads."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._poll_counts: dict[ir.Op, Operand] = {}
        counts = [len(reported(op)) for op in plan.sites if DEFINITIONS[op.name].faults]
        self._fatal = self.out.merge("fault", ["i32", *["i64"] * max(counts, default=0)])

    def special_register(self, name: str) -> Operand:
        return self.out.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def assemble(self, type: str, text: str, constraints: str, *arguments: Operand) -> Operand:
        """PTX that reads or writes memory, and so stays where it is."""
        callee = f'asm sideeffect "{text}", "{",".join(filter(None, [constraints, "~{memory}"]))}"'
        return self.out.invoke(type, callee, arguments)

    def end_thread(self) -> None:
        self.out.end("ret void")

    def finish_faults(self) -> None:
        """Write the block that every fatal fault jumps to."""
        self.out.begin(self._fatal)
        self._record(self._fatal.phis[0], self._fatal.phis[1:])
        self.end_thread()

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
