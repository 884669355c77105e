"""The facts about a kernel that its code and its launches must agree on."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.target import Target
from oxide.ir import analysis
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.definition import has_trait
from oxide.runtime.abi import Slot

MAX_LOCAL_BYTES = 256 * 1024

_HARD_FOR_PTXAS = ("local", "recursion", "target.asm")


@dataclass(frozen=True)
class Plan:
    """A kernel's final IR, with the results of the analyses that the back ends need."""

    kernel: ir.Kernel
    target: Target
    text: str
    slots: list[Slot]
    requirements: analysis.Requirements
    shared: analysis.SharedLayout
    polling: set[ir.Op]
    sites: dict[ir.Op, int]
    """A number for each operation that can fault or wait."""
    nonfatal_faults: set[ir.Op]
    """The checks after whose failure a GPU thread keeps running, since others wait for it."""
    tensor_maps: dict[tuple[object, ...], int]
    optimize_lightly: bool
    """LLVM's level 1 suffices, since ptxas optimises such a kernel as well as level 2 would."""

    @property
    def symbol(self) -> str:
        """The kernel's name in PTX's characters, prefixed so that it clashes with no library's."""
        return "oxide_" + re.sub(r"\W", "_", self.kernel.name, flags=re.ASCII)

    @cached_property
    def key(self) -> int:
        return int.from_bytes(hashlib.sha256(self.text.encode()).digest()[:7], "little")


def tensor_map_identity(op: ir.Op) -> tuple[object, ...]:
    """Two `gpu.tensor_map` operations that agree on this share one descriptor."""
    return (op.operands[0], *(op.attributes[name] for name in ("axes", "box", "swizzle")))


def distinct_tensor_maps(kernel: ir.Kernel) -> dict[tuple[object, ...], int]:
    found = (tensor_map_identity(op) for op in kernel.body.walk() if op.name == "gpu.tensor_map")
    return {identity: number for number, identity in enumerate(dict.fromkeys(found))}


def make_plan(kernel: ir.Kernel, target: Target, slots: list[Slot]) -> Plan:
    """Raises `CompileError` if the target could not run the kernel safely."""
    ops = list(kernel.body.walk())
    requirements, shared = analysis.requirements(kernel), analysis.shared_layout(kernel)
    check_memory(ops, shared, target)
    _check_early_start(kernel, ops)
    polling = analysis.polling_loops(kernel)
    faulting = [op for op in ops if DEFINITIONS[op.name].faults]
    sites = faulting + [op for op in ops if has_trait(op, "yields") or op in polling]
    return Plan(
        kernel=kernel,
        target=target,
        text=ir.to_text(kernel),
        slots=slots,
        requirements=requirements,
        shared=shared,
        polling=polling,
        sites={op: number for number, op in enumerate(sites)},
        nonfatal_faults=_nonfatal_faults(kernel, faulting) if requirements.every_thread else set(),
        tensor_maps=distinct_tensor_maps(kernel),
        optimize_lightly=not any(op.name in _HARD_FOR_PTXAS for op in ops),
    )


def _nonfatal_faults(kernel: ir.Kernel, faulting: list[ir.Op]) -> set[ir.Op]:
    uniformity = analysis.grid_uniformity(kernel)
    partial = [op for op in faulting if not uniformity.is_uniform(op)]
    for op in partial:
        if op.name == "raise":
            raise CompileError(
                f"only some threads may raise {op.attributes['exception']} here, and the others"
                " would wait for them for ever at an mbarrier or a warpgroup operation",
                "use `assert`, which reports the fault and lets the thread go on",
                op.location,
            )
    return set(partial)


def _check_early_start(kernel: ir.Kernel, ops: list[ir.Op]) -> None:
    """With programmatic dependent launch, the previous kernel may still be writing the arguments
    until `wait_for_previous`. So refuse any access, or exit, before that call."""
    wait = next((op for op in ops if op.attributes.get("what") == "early_start"), None)
    if wait is None:
        return
    if wait not in kernel.body.ops:
        problem = "every thread must call `wait_for_previous`, outside any branch or loop"
        raise CompileError(problem, "", wait.location)
    for op in ops[: ops.index(wait)]:
        spaces = {operand.type for operand in op.operands}
        # With shared memory, an operation on a tensor map is a TMA copy; without, a prefetch.
        is_access = ir.GLOBAL in spaces or {ir.GENERIC, ir.SHARED} <= spaces
        ends = op.name == "return" and "unreachable" not in op.attributes
        if ends or (is_access and has_trait(op, "memory")):
            problem = "this comes before `wait_for_previous`, while the previous kernel still runs"
            raise CompileError(problem, "wait first", op.location)


def check_memory(ops: list[ir.Op], shared: analysis.SharedLayout, target: Target) -> None:
    """Raises `CompileError` if the kernel needs more shared or local memory than there is."""
    chip = target.architecture
    if shared.size > chip.max_shared_bytes:
        largest = max(shared.offsets, key=lambda op: op.attributes["bytes"])
        raise CompileError(
            f"the kernel needs {shared.size} bytes of shared memory,"
            f" and {chip.name} allows {chip.max_shared_bytes}",
            "use smaller tiles or fewer stages",
            largest.location,
        )
    local = {op: op.attributes["bytes"] for op in ops if op.name == "local"}
    for op in ops:
        if op.name == "recursion":
            local[op] = analysis.stack_frame(op).size * op.attributes["depth"]
    if sum(local.values()) > MAX_LOCAL_BYTES:
        raise CompileError(
            f"each thread's own arrays and recursive calls take {sum(local.values())} bytes,"
            f" and the limit is {MAX_LOCAL_BYTES}",
            "pass scratch memory as an argument",
            max(local, key=local.__getitem__).location,
        )
