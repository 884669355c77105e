"""What a GPU thread does when it fails, or when another has."""

from collections.abc import Sequence
from dataclasses import replace

from oxide import ir
from oxide.codegen.llvm.checks import reported
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.ptx import giving_up, leases
from oxide.codegen.ptx.cluster_barrier import ClusterBarrier
from oxide.ir.dialects import DEFINITIONS
from oxide.runtime.abi.fault_record import offset_of

CLAIM = Operand("ptr addrspace(1)", "%claim")


class FaultLowering(Lowering):
    """The part of the GPU's lowering that reports faults and ends threads."""

    def __init__(self, plan: Plan) -> None:
        self._patience = giving_up.watched_loops(plan)
        super().__init__(replace(plan, polling=set(self._patience)))
        self._since: dict[ir.Op, Operand] = {}
        ops = list(plan.kernel.body.walk()) if plan.requirements.every_thread else []
        self._assembly = "".join(op.attributes.get("template", "") for op in ops)
        self._lease = self._clock() if leases.needs_leases(plan, bool(self._patience)) else None
        self._linger = giving_up.LINGER if self._lease or "cp.async.bulk" in self._assembly else ""
        self._meets_cluster = "barrier.cluster" in self._assembly or any(
            op.name in ("gpu.cluster_barrier", "gpu.cluster_pointer") for op in ops
        )
        self.cluster_barrier = ClusterBarrier(self.out, ops)
        has_wgmma = "wgmma.mma" in self._assembly
        self._after_wgmma = giving_up.after_wgmma(plan.kernel.body) if has_wgmma else set()
        counts = [len(reported(op)) for op in plan.sites if DEFINITIONS[op.name].faults]
        self._fatal = self.out.merge("fault", ["i32", *["i64"] * max(counts, default=0)])

    def special_register(self, name: str) -> Operand:
        return self.out.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def assemble(self, type: str, text: str, constraints: str, *arguments: Operand) -> Operand:
        """PTX that reads or writes memory, and so stays where it is."""
        callee = f'asm sideeffect "{text}", "{",".join(filter(None, [constraints, "~{memory}"]))}"'
        return self.out.invoke(type, callee, arguments)

    def end_thread(self) -> None:
        if self._lease:
            self.assemble("void", leases.LINGER_AFTER_FAULT, "l", CLAIM)
        self.out.end("ret void")

    def finish_faults(self) -> None:
        """Write the block that every fatal fault jumps to."""
        self.out.begin(self._fatal)
        self._record(self._fatal.phis[0], self._fatal.phis[1:])
        # In a kernel that has these, a fault is fatal only if every thread meets it. Until they
        # all have, other blocks may still signal this one or copy into it.
        if self._meets_cluster:
            self.cluster_barrier.meet_to_end()
        if self._linger:
            self.assemble("void", self._linger, "")
        self.end_thread()

    def before_access(self, op: ir.Op) -> None:
        """Renew the thread's lease, if `op` needs one."""
        if self._lease and op.operands[0].type is ir.CLUSTER:
            self._look_out(self._lease, giving_up.BRIEF, self._finish(op))

    def fault(self, op: ir.Op, values: Sequence[Operand]) -> None:
        site = Operand("i32", str(self.plan.sites[op]))
        if op in self.plan.going_on:
            # Inline, since any call makes the assembler serialise wgmma instructions.
            self._record(site, values)
        else:
            # Something that cannot run early, or the assembler gathers the values on the fast path.
            self.assemble("void", "membar.cta;", "")
            unused = [Operand("i64", "0")] * (len(self._fatal.phis) - 1 - len(values))
            self.out.jump(self._fatal, [site, *values, *unused])

    def _record(self, site: Operand, values: Sequence[Operand]) -> None:
        out = self.out
        end = out.merge("recorded")
        take = f"atom.global.exch.b32 $0, [$1], {giving_up.tag(self.plan)};"
        earlier = self.assemble("i32", take, "=r,l", CLAIM)
        late = out.branch(out.binary("icmp eq", earlier, 0))
        place = out.offset(CLAIM, offset_of("record"))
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
                place = out.offset(record, offset_of(name) + position * int(word.type[1:]) // 8)
                out.do(f"store volatile {word}, {place}")
        out.jump(end)
        out.begin(late)
        out.jump(end)
        out.begin(end)

    def wait_until(self, op: ir.Op, test: str, *arguments: Operand) -> None:
        """Repeat PTX until it sets the predicate `over`. Its 32-bit `arguments` are from `$1`."""
        finish = self._finish(op) + (self._linger if self._lease else "")
        look_out = giving_up.look_out(self.plan, giving_up.STALLED, "$0", "since", finish)
        text = (
            f"{{ .reg .pred over; .reg .b32 since; {test} @over bra OVER;"
            f" RESTART: mov.u32 since, %clock; AGAIN: {test} @over bra OVER; {look_out} OVER: }}"
        )
        constraints = ",".join(["l", *"r" * len(arguments), "~{memory}"])
        callee = f'asm sideeffect "{text}", "{constraints}"'
        self.out.invoke("void", callee, [CLAIM, *arguments], " convergent")

    def _finish(self, op: ir.Op) -> str:
        return giving_up.FINISH_WGMMA if op in self._after_wgmma else ""

    def begin_polling(self, loop: ir.Op) -> None:
        self._since[loop] = self._clock()

    def poll(self, loop: ir.Op, before: Sequence[Operand], after: Sequence[Operand]) -> None:
        self._look_out(self._since[loop], self._patience[loop], self._finish(loop))

    def _clock(self) -> Operand:
        """A variable that has the time."""
        place = self.out.alloca(4, 4)
        self.out.do(f"store {self.special_register('clock')}, {place}")
        return place

    def _look_out(self, place: Operand, patience: int, finish: str) -> None:
        look_out = giving_up.look_out(self.plan, patience, "$1", "$0", finish + self._linger)
        text = f"{{ {look_out} RESTART: mov.u32 $0, %clock; AGAIN: }}"
        since = self.out.value("i32", f"load i32, {place}")
        since = self.assemble("i32", text, "=r,l,0", CLAIM, since)
        self.out.do(f"store {since}, {place}")
