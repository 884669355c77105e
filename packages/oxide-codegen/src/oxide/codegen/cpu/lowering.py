"""One thread of a kernel as a native function: a coroutine if it ever waits."""

import functools
from collections.abc import Sequence
from importlib import resources
from string import Template

from oxide import ir
from oxide.codegen.llvm.lowering import Lowering
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Operand, literal, suffix
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import carried
from oxide.runtime.abi.fault_record import offset_of

THREAD = Operand("ptr", "%thread")
_PARAMETERS = Operand("ptr", "%parameters")
_NO_TOKEN, _NULL, _FALSE = Operand("token", "none"), Operand("ptr", "null"), Operand("i1", "false")
_STATE_ALIGN = 16
_STACK_BYTES = 2048
"""The most that a thread's arrays and recursive calls take of the host's stack."""
_HEAP_ALIGN = 1024


@functools.cache
def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def _innermost_fors(region: ir.Region, loop: ir.Op | None = None) -> list[ir.Op | None]:
    """The innermost `for` around each `gpu.logical_position`, outer ones first."""
    found = [loop for op in region.ops if op.name == "gpu.logical_position"]
    for op in region.ops:
        for nested in op.regions:
            found += _innermost_fors(nested, op if op.name == "for" else loop)
    return found


class CpuLowering(Lowering):
    """What the rules for the CPU share. Calls to `oxide.*` go to `scheduler.ll`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.waits = any(not DEFINITIONS[op.name].faults for op in plan.sites)
        self._state: dict[object, int] = {}
        self._state_bytes = self._stack_bytes = self._heap_bytes = 0
        self.operations = self.out.alloca(8, 8)
        """Holds the number of operations that the thread has run since its last safepoint."""
        self._finished, self._suspended = self.out.merge("finished"), self.out.merge("suspended")
        loops = _innermost_fors(plan.kernel.body)
        self._logical = self.out.alloca(24, 4) if loops else None
        """Holds the operands of the last `gpu.logical_position`."""
        self._logical_loops = {op: loop for loop in loops if loop for op in loop.body.walk()}
        """For an operation in a loop over logical threads, that loop."""
        # Polling loops with no store change nothing that another thread can see, so the deadlock
        # detector does not count their iterations as progress.
        self.idle = {
            op
            for loop in plan.polling
            if not any(op.name == "store" for op in loop.body.walk())
            for op in (loop, *loop.body.walk())
        }

    def module(self) -> str:
        """The text of the whole module."""
        out = self.out
        handle = self._begin_coroutine() if self.waits else _NULL
        slots = [slot for slot in self.plan.slots if slot.kind not in ("tensor_map", "fault")]
        for parameter, slot in zip(self.plan.kernel.parameters, slots, strict=True):
            type, place = self.type(parameter.type), out.offset(_PARAMETERS, slot.offset)
            self.values[parameter] = out.value(type, f"load {type}, {place}, align 1")
        out.do(f"store i64 0, {self.operations}")
        if self._logical:
            self._store_logical(self._physical_position())
            out.globals["logical faults"] = _source("logical_faults.ll")
        self.begin_thread()
        self.region(self.plan.kernel.body)
        out.begin(self._finished)
        if self.waits:
            self.scheduler("void", "retire")
        out.jump(self._suspended)
        out.begin(self._suspended)
        if self.waits:
            out.call("void", "llvm.coro.end", handle, _FALSE, _NO_TOKEN)
        out.end(f"ret {handle}")
        kind = "presplitcoroutine" if self.waits else "alwaysinline"
        thread = f"define internal ptr @oxide.thread({THREAD}, {_PARAMETERS}) nounwind {kind}"
        scheduler = Template(_source("scheduler.ll")).substitute(
            symbol=self.plan.symbol,
            state_bytes=self._state_bytes,
            heap_bytes=self._heap_bytes + -self._heap_bytes % _HEAP_ALIGN,
            waits=literal(ir.BOOL, self.waits),
        )
        return "\n".join([scheduler, *out.globals.values(), f"{thread} {{\n{out.body()}\n}}"])

    def begin_thread(self) -> None:
        """Runs before the kernel's first operation."""

    def _begin_coroutine(self) -> Operand:
        out = self.out
        identity = out.call("token", "llvm.coro.id", Operand("i32", "16"), _NULL, _NULL, _NULL)
        frame = self.scheduler("ptr", "frame", out.call("i64", "llvm.coro.size.i64"))
        allocated = out.branch(out.binary("icmp eq", frame, _NULL))
        out.end("ret ptr null")
        out.begin(allocated)
        return out.call("ptr", "llvm.coro.begin", identity, frame)

    def scheduler(self, type: str, function: str, *arguments: Operand) -> Operand:
        return self.out.invoke(type, f"@oxide.{function}", [THREAD, *arguments])

    def suspend(self, op: ir.Op) -> None:
        """Return to the scheduler. `llvm.coro.suspend` must be in the coroutine, not a callee."""
        out = self.out
        site = Operand("i32", str(self.plan.sites[op]))
        self.scheduler(
            "void", "suspend", site, Operand("i1", literal(ir.BOOL, op not in self.idle))
        )
        outcome = out.call("i8", "llvm.coro.suspend", _NO_TOKEN, _FALSE)
        resumed, destroyed = out.label("resumed"), out.label("destroyed")
        cases = f"[i8 0, label %{resumed} i8 1, label %{destroyed}]"
        out.end(f"switch {outcome}, label %{self._suspended.label} {cases}")
        out.begin(destroyed)
        out.begin(resumed)

    def local_memory(self, size: int, align: int) -> Operand:
        if self._stack_bytes + size <= _STACK_BYTES:
            self._stack_bytes += size
            return super().local_memory(size, align)
        start = self._heap_bytes + -self._heap_bytes % align
        self._heap_bytes = start + size
        return self.out.offset(self.scheduler("ptr", "heap"), start)

    def state(self, name: object, size: int) -> Operand:
        if name not in self._state:
            self._state[name] = self._state_bytes
            self._state_bytes += size + -size % _STATE_ALIGN
        return self.out.offset(self.scheduler("ptr", "state"), self._state[name])

    def math(self, function: str, type: ir.Type, arguments: Sequence[Operand]) -> Operand:
        llvm_type = self.type(type)
        if function == "rsqrt":
            root = self.out.call(llvm_type, f"llvm.sqrt.{suffix(type)}", *arguments)
            return self.out.binary("fdiv", Operand(llvm_type, "1.0"), root)
        if function == "fmod":
            # LLVM would turn the call into an `frem` that it assumes never to meet a NaN.
            return self.out.binary("frem", *arguments)
        name = function + "f" * (type is ir.F32)
        if not self.plan.kernel.attributes.get("fixed_rounding"):
            return self.out.call(llvm_type, name, *arguments)
        # LLVM's value for a call whose arguments become constants may not be the library's.
        self.out.declare(llvm_type, name, [llvm_type] * len(arguments))
        facts = " nobuiltin nounwind willreturn memory(none)"
        return self.out.invoke(llvm_type, f"@{name}", arguments, facts)

    def end_thread(self) -> None:
        self.out.jump(self._finished)

    def fault_flag(self) -> Operand:
        slot = next(slot for slot in self.plan.slots if slot.kind == "fault")
        place = self.out.offset(_PARAMETERS, slot.offset)
        return self.out.value("ptr", f"load ptr, {place}, align 1")

    def fault(self, op: ir.Op, values: Sequence[Operand]) -> None:
        """The first fault ends the whole launch, so no thread has to keep running. In a coarsened
        kernel it ends only the logical thread, since a lower one may be still to run."""
        out, fault_flag = self.out, self.fault_flag()
        if self._logical:
            self._skip_unless_lowest(op, self._logical)
        site, key = Operand("i32", str(self.plan.sites[op])), Operand("i64", str(self.plan.key))
        record = self.scheduler("ptr", "fault", fault_flag, site, key)
        for position, value in enumerate(values):
            out.do(f"store {value}, {out.offset(record, offset_of('values') + 8 * position)}")
        if self._logical:
            lengths = self.plan.kernel.attributes.get("tile", (1, 1, 1))
            tile = out.vector([Operand("i64", str(length)) for length in lengths])
            self.scheduler("void", "logical_fault", record, self._logical, tile)
        self._end_logical_thread(op)

    def begin_logical_thread(self, op: ir.Op) -> None:
        """The lowering of `gpu.logical_position`."""
        assert self._logical
        self._store_logical([self.out.convert("trunc", word, "i32") for word in self.operands(op)])
        self._skip_unless_lowest(op, self._logical)

    def _store_logical(self, words: Sequence[Operand]) -> None:
        self.out.do(f"store {self.out.vector(words)}, {self._logical}, align 4")

    def _physical_position(self) -> list[Operand]:
        out, axes = self.out, [Operand("i32", str(axis)) for axis in range(3)]
        block, lengths, thread = (
            [self.scheduler("i32", name, axis) for axis in axes]
            for name in ("block_idx", "block_dim", "thread_idx")
        )
        starts = [out.binary("mul", *pair) for pair in zip(block, lengths, strict=True)]
        return [*(out.binary("add", *pair) for pair in zip(starts, thread, strict=True)), *lengths]

    def _skip_unless_lowest(self, op: ir.Op, logical: Operand) -> None:
        """A thread after one that has faulted would not have run, and might never end."""
        out, onwards = self.out, self.out.merge("lowest")
        precedes = out.invoke("i1", "@oxide.precedes_faults", [self.fault_flag(), logical])
        skipped = out.branch(precedes, likely=True)
        out.jump(onwards)
        out.begin(skipped)
        self._end_logical_thread(op)
        out.begin(onwards)

    def _end_logical_thread(self, op: ir.Op) -> None:
        if loop := self._logical_loops.get(op):
            self.out.jump(self.merges[loop], [self.operand(value) for value in carried(loop)])
        else:
            self.end_thread()

    def begin_polling(self, loop: ir.Op) -> None:
        """The CPU needs no timer: its scheduler detects deadlock."""

    def poll(self, loop: ir.Op, before: Sequence[Operand], after: Sequence[Operand]) -> None:
        for value, old, new in zip(loop.operands, before, after, strict=True):
            self.note_change(value.type, old, new)
        self.scheduler("void", "yield")
        self.suspend(loop)

    def note_change(self, type: ir.Type, old: Operand, new: Operand) -> None:
        """Report progress to the deadlock detector if the two values differ."""
        if type.is_float:
            old, new = (self.out.convert("bitcast", value, f"i{type.bits}") for value in (old, new))
        self.scheduler("void", "progress", self.out.binary("icmp ne", old, new))
