"""A thread's use of its cluster's barrier, at which it may arrive only once in each phase."""

from collections.abc import Sequence

from oxide import ir
from oxide.codegen.llvm.writer import Operand, Writer

_STEPS = {"arrive": ("arrive",), "wait": (), "both": ("arrive", "wait")}


class ClusterBarrier:
    """Keeps a flag for an open arrival, if the kernel can have one. LLVM usually folds it away."""

    def __init__(self, out: Writer, ops: Sequence[ir.Op]) -> None:
        self._out, self._flag = out, None
        if any(op.name == "gpu.cluster_barrier" and op.attributes["part"] != "both" for op in ops):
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

    def meet_to_end(self) -> None:
        """Wait until every thread has come here."""
        if self._flag:
            # Only some may have an open arrival, so all finish that phase before the last one.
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
