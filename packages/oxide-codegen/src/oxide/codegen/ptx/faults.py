"""How a GPU thread records a fault and exits, and waits for threads that may have faulted."""

from collections.abc import Sequence
from dataclasses import replace

from oxide import ir
from oxide.codegen.llvm.checks import reported
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand, Writer
from oxide.codegen.ptx import watchdog
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.definition import has_trait
from oxide.runtime.abi.fault_record import offset_of

_STEPS = {
    "arrive": ("arrive",),
    "wait": (),
    "both": ("arrive", "wait"),
    "relaxed": ("arrive.relaxed", "wait"),
}


class ClusterBarrier:
    """Lowers the cluster barrier, at which a thread may arrive only once in each phase.

    If the kernel splits the barrier, a variable says whether the thread has arrived and not yet
    waited. LLVM usually folds it away.
    """

    def __init__(self, out: Writer, ops: Sequence[ir.Op]) -> None:
        self._out, self._flag = out, None
        if any(
            op.name == "gpu.cluster_barrier" and op.attributes["part"] in ("arrive", "wait")
            for op in ops
        ):
            self._flag = out.alloca(4, 4)
            out.do(f"store i32 0, {self._flag}")

    def perform(self, part: str) -> Operand:
        """The lowering of `gpu.cluster_barrier`."""
        was_open = Operand("i1", "false")
        if self._flag:
            was_open = self._flag_is(1)
            self._out.do(f"store i32 {int(part == 'arrive')}, {self._flag}")
            self._step_if(was_open, "wait")
        self._steps(*_STEPS[part])
        return was_open

    def sync_before_exit(self) -> None:
        """Wait until every thread of the cluster is about to exit."""
        if self._flag:
            # Only some threads may have arrived. All complete that phase, and then one more.
            self._step_if(self._flag_is(0), "arrive")
            self._steps("wait")
        self._steps("arrive", "wait")

    def _flag_is(self, value: int) -> Operand:
        return self._out.binary("icmp eq", self._out.value("i32", f"load i32, {self._flag}"), value)

    def _steps(self, *steps: str) -> None:
        for step in steps:
            self._out.call("void", f"llvm.nvvm.barrier.cluster.{step}")

    def _step_if(self, condition: Operand, step: str) -> None:
        out, end = self._out, self._out.merge("stepped")
        skipped = out.branch(condition)
        self._steps(step)
        out.jump(end)
        out.begin(skipped)
        out.jump(end)
        out.begin(end)


FAULT_FLAG = Operand("ptr addrspace(1)", "%fault_flag")


class FaultLowering(Lowering):
    """The part of the GPU's lowering that reports faults and ends threads."""

    def __init__(self, plan: Plan) -> None:
        self._timeouts = watchdog.loop_timeouts(plan)
        super().__init__(replace(plan, polling=set(self._timeouts)))
        self._since: dict[ir.Op, Operand] = {}
        # In any other kernel a faulted thread exits at once, with nothing to finish first.
        ops = list(plan.kernel.body.walk()) if plan.requirements.every_thread else []
        is_guarded = watchdog.needs_exit_guard(plan, bool(self._timeouts))
        self._exit_guard = self._start_timer() if is_guarded else None
        """Holds the time at which the thread last saw the fault flag clear."""
        is_delayed = is_guarded or any(has_trait(op, "bulk_copy") for op in ops)
        self._exit_delay = watchdog.EXIT_DELAY if is_delayed else ""
        self._uses_cluster = any(has_trait(op, "cluster") for op in ops)
        self.cluster_barrier = ClusterBarrier(self.out, ops)
        has_mma = any(has_trait(op, "async_mma") for op in ops)
        self._drains = watchdog.exit_drains(plan.kernel.body) if has_mma else {}
        counts = [len(reported(op)) for op in plan.sites if DEFINITIONS[op.name].faults]
        self._fatal = self.out.merge("fault", ["i32", *["i64"] * max(counts, default=0)])
        self._logical: list[Operand] = []
        """Variables that hold the operands of the last `gpu.logical_position`."""
        if any(op.name == "gpu.logical_position" for op in plan.kernel.body.walk()):
            self._logical = [self.out.alloca(4, 4) for _ in range(6)]
            block, lengths, thread = map(self._registers, ("ctaid", "ntid", "tid"))
            starts = [self.out.binary("mul", *pair) for pair in zip(block, lengths, strict=True)]
            own = [self.out.binary("add", *pair) for pair in zip(starts, thread, strict=True)]
            self.set_logical_position([*own, *lengths])

    def set_logical_position(self, words: Sequence[Operand]) -> None:
        for word, place in zip(words, self._logical, strict=True):
            self.out.do(f"store {word}, {place}")

    def _reported_position(self) -> dict[str, list[Operand]]:
        """The record's `block` and `thread`."""
        if not self._logical:
            return {"block": self._registers("ctaid"), "thread": self._registers("tid")}
        words = [self.out.value("i32", f"load i32, {place}") for place in self._logical]
        axes = list(zip(words[:3], words[3:], strict=True))
        return {
            "block": [self.out.binary("udiv", *axis) for axis in axes],
            "thread": [self.out.binary("urem", *axis) for axis in axes],
        }

    def _registers(self, name: str) -> list[Operand]:
        return [self.special_register(f"{name}.{axis}") for axis in "xyz"]

    def special_register(self, name: str) -> Operand:
        return self.out.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def assemble(self, type: str, text: str, constraints: str, *arguments: Operand) -> Operand:
        """Emit PTX that may read or write memory, so that LLVM does not move it."""
        callee = f'asm sideeffect "{text}", "{",".join(filter(None, [constraints, "~{memory}"]))}"'
        return self.out.invoke(type, callee, arguments)

    def end_thread(self) -> None:
        if self._exit_guard:
            self.assemble("void", watchdog.EXIT_DELAY_IF_FAULTED, "l", FAULT_FLAG)
        self.out.end("ret void")

    def finish_faults(self) -> None:
        """Emit the basic block that every fatal fault jumps to."""
        self.out.begin(self._fatal)
        self._record(self._fatal.phis[0], self._fatal.phis[1:])
        # In a kernel with clusters or bulk copies, a fault is fatal only if every thread raises it.
        # Until they all have, other blocks may still signal this one or copy into it.
        if self._uses_cluster:
            self.cluster_barrier.sync_before_exit()
        if self._exit_delay:
            self.assemble("void", self._exit_delay, "")
        self.end_thread()

    def before_access(self, op: ir.Op) -> None:
        """The cluster exit guard: check the fault flag before accessing another block's memory."""
        if self._exit_guard and op.operands[0].type is ir.CLUSTER:
            self._check_timeout(self._exit_guard, watchdog.SHORT_TIMEOUT, self._drains.get(op, ""))

    def fault(self, op: ir.Op, values: Sequence[Operand]) -> None:
        site = Operand("i32", str(self.plan.sites[op]))
        if op in self.plan.nonfatal_faults:
            # Inline, since any call makes ptxas serialise the kernel's wgmmas.
            self._record(site, values)
        else:
            # An instruction that cannot be hoisted. Without it, ptxas moves the copies of the
            # fault's values to the fast path.
            self.assemble("void", "membar.cta;", "")
            unused = [Operand("i64", "0")] * (len(self._fatal.phis) - 1 - len(values))
            self.out.jump(self._fatal, [site, *values, *unused])

    def _record(self, site: Operand, values: Sequence[Operand]) -> None:
        out = self.out
        end = out.merge("recorded")
        set_flag = f"atom.global.exch.b32 $0, [$1], {watchdog.kernel_tag(self.plan)};"
        earlier = self.assemble("i32", set_flag, "=r,l", FAULT_FLAG)
        lost = out.branch(out.binary("icmp eq", earlier, 0))
        place = out.offset(FAULT_FLAG, offset_of("record"))
        record = out.value(FAULT_FLAG.type, f"load {FAULT_FLAG.type}, {place}, align 8")
        fields = {
            "site": [site],
            "key": [Operand("i64", str(self.plan.key))],
            **self._reported_position(),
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
        out.begin(lost)
        out.jump(end)
        out.begin(end)

    def wait_until(self, op: ir.Op, test: str, *arguments: Operand) -> None:
        """Spin under the watchdog until PTX `test` sets `over`. 32-bit `arguments` are `$1`..."""
        drain = self._drains.get(op, "") + (self._exit_delay if self._exit_guard else "")
        check = watchdog.timeout_check(self.plan, watchdog.STALL_TIMEOUT, "$0", "since", drain)
        text = (
            f"{{ .reg .pred over; .reg .b32 since; {test} @over bra OVER;"
            f" RESTART: mov.u32 since, %clock; AGAIN: {test} @over bra OVER; {check} OVER: }}"
        )
        constraints = ",".join(["l", *"r" * len(arguments), "~{memory}"])
        callee = f'asm sideeffect "{text}", "{constraints}"'
        self.out.invoke("void", callee, [FAULT_FLAG, *arguments], " convergent")

    def begin_polling(self, loop: ir.Op) -> None:
        self._since[loop] = self._start_timer()

    def poll(self, loop: ir.Op, before: Sequence[Operand], after: Sequence[Operand]) -> None:
        self._check_timeout(self._since[loop], self._timeouts[loop], self._drains.get(loop, ""))

    def _start_timer(self) -> Operand:
        """A new variable that holds the current clock."""
        place = self.out.alloca(4, 4)
        self.out.do(f"store {self.special_register('clock')}, {place}")
        return place

    def _check_timeout(self, place: Operand, timeout: int, drain: str) -> None:
        check = watchdog.timeout_check(self.plan, timeout, "$1", "$0", drain + self._exit_delay)
        text = f"{{ {check} RESTART: mov.u32 $0, %clock; AGAIN: }}"
        since = self.out.value("i32", f"load i32, {place}")
        since = self.assemble("i32", text, "=r,l,0", FAULT_FLAG, since)
        self.out.do(f"store {since}, {place}")
