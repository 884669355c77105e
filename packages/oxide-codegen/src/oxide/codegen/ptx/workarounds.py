"""Workarounds for miscompilations by ptxas, which is also the driver's JIT compiler.

Each is one entry of `WORKAROUNDS`, and has a reproducer in `tests/lang/test_ptxas_workarounds.py`.
Most rewrite the finished PTX, since LLVM would optimise the change away. The others select IR
operations that the lowering must emit differently.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from oxide import ir
from oxide.ir.dialects.definition import has_trait

F = TypeVar("F", Callable[[str], str], Callable[[ir.Kernel], set[ir.Op]])


@dataclass
class Workaround(Generic[F]):
    """One miscompilation. The docstring of `apply` says what goes wrong, and how it is avoided."""

    apply: F
    seen_in: tuple[str, ...]
    """The ptxas versions in which it has been seen. The user's driver may have any version, so
    every workaround is always applied."""


WORKAROUNDS: dict[str, Workaround[Any]] = {}


def _workaround(*seen_in: str) -> Callable[[F], Workaround[F]]:
    def declare(apply: F) -> Workaround[F]:
        entry = WORKAROUNDS[apply.__name__] = Workaround(apply, seen_in)
        return entry

    return declare


def rewrite(ptx: str) -> str:
    """Apply the workarounds that edit PTX. The first two need LLVM's basic blocks untouched."""
    for workaround in (
        merged_64_bit_value,
        countdown_loop,
        early_accumulator_read,
        divergent_barrier,
        narrowing_store,
        select_64_bit,
        folded_approximation,
    ):
        ptx = workaround.apply(ptx)
    return ptx


_BLOCK = re.compile(
    r"^(?:\$L__(?P<label>BB\w+)|// %bb\.\d+):(?P<comments>.*\n(?: +//.*\n)*)"
    r"(?P<code>(?:(?!\$L__BB|// %bb\.).*\n)*)",
    re.M,
)
_NO_UNROLL = '\t.pragma "nounroll";\n'
_WIDE = re.compile(r"%rd\d+\b")
_DEFINITION = re.compile(r"^\t[a-z][\w.:]*\s+(%rd\d+),(.*)", re.M)
_JUMP = re.compile(r"^(?:\t(?:@\S+ )?(?:bra|brx|ret)\b|\t?\$L_brx|\})", re.M)


@_workaround("13.0")
def merged_64_bit_value(ptx: str) -> str:
    """Where paths give a 64-bit register different values, ptxas may turn the merge into a select
    in its uniform registers, which loses the high word. So such values cross basic blocks as two
    32-bit halves. A register that is set once and then only incremented is no such merge."""
    definitions = Counter(
        name for name, rest in _DEFINITION.findall(ptx) if name not in _WIDE.findall(rest)
    )
    merged = {name for name, count in definitions.items() if count > 1}
    if not merged:
        return ptx

    def join_and_split(block: re.Match[str]) -> str:
        code = block["code"]
        names = sorted(merged.intersection(_WIDE.findall(code)))
        start = len(_NO_UNROLL) * code.startswith(_NO_UNROLL)
        jump = _JUMP.search(code, code.rfind("// end inline asm") + 1)
        end = jump.start() if jump else len(code)
        join = "".join(f"\tmov.b64 {name}, {{{name}_low, {name}_high}};\n" for name in names)
        split = "".join(f"\tmov.b64 {{{name}_low, {name}_high}}, {name};\n" for name in names)
        head = block[0].removesuffix(code)
        return head + code[:start] + join + code[start:end] + split + code[end:]

    halves = ", ".join(f"{name}_low, {name}_high" for name in sorted(merged))
    return _BLOCK.sub(join_and_split, ptx).replace("// %bb.0:", f"\t.reg .b32 {halves};\n// %bb.0:")


_DECREMENT = re.compile(r"\badd\.s\d+\s+(%\w+), (%\w+), -\d+;")
_COPY_OR_STEP = re.compile(r"\b(?:add|sub|mov|cvt)(?:\.[bsu]\d+)+\s+(%\w+), (%\w+)")
_COMPARISON = re.compile(r"\bsetp\.[lg][te]\.[su]\d+\s+%\w+, (\S+), (\S+);")


@_workaround("12.8", "13.0", "13.3", "13.5")
def countdown_loop(ptx: str) -> str:
    """When ptxas unrolls a loop that counts down, it takes the loop's bound for a lower bound. That
    is wrong if it ends by wrapping, as `while 0 <= i < 100` does once LLVM has made it one unsigned
    comparison. So an innermost loop that compares a decremented value is marked `nounroll`."""
    headers: dict[str, int] = {}
    bodies: dict[str, str] = defaultdict(str)
    for block in _BLOCK.finditer(ptx):
        if "Inner Loop Header" in block["comments"]:
            headers[block["label"]] = block.start("code")
            bodies[block["label"]] += block["code"]
        elif loop := re.search(r"in Loop: Header=(\w+)", block["comments"]):
            bodies[loop[1]] += block["code"]
    for label, start in reversed(headers.items()):
        decremented = {name for pair in _DECREMENT.findall(bodies[label]) for name in pair}
        for result, source in _COPY_OR_STEP.findall(bodies[label]) * 2:
            if source in decremented:
                decremented.add(result)
        if not decremented.isdisjoint(
            name for pair in _COMPARISON.findall(bodies[label]) for name in pair
        ):
            ptx = ptx[:start] + _NO_UNROLL + ptx[start:]
    return ptx


_WAIT = re.compile(r"^\twgmma\.wait_group\.sync\.aligned \d+;", re.M)
_OPAQUE_BRANCH = (
    "{ .reg .pred none; .reg .b32 lanes; AGAIN: activemask.b32 lanes;"
    " setp.eq.u32 none, lanes, 0; @none bra.uni AGAIN; }"
)


@_workaround("12.8", "13.0", "13.3", "13.5")
def early_accumulator_read(ptx: str) -> str:
    """When ptxas fuses two conversions of a wgmma's accumulators into one instruction, it may
    schedule that before the wait. So each wait is followed by a branch that is never taken: ptxas
    cannot prove that, and moves nothing across it."""
    return _WAIT.sub(lambda wait: f"{wait[0]} {_OPAQUE_BRANCH}", ptx)


_UNALIGNED_BARRIER = re.compile(r"^\tbarrier\.(?:sync|red\.\w+\.\w+)\s", re.M)


@_workaround("13.0")
def divergent_barrier(ptx: str) -> str:
    """If a warp reaches a barrier without `.aligned` in parts, as after some lanes have spun, other
    warps may pass one barrier too many. So the warp reconverges first, which is always right, since
    the barrier needs all its lanes."""
    return _UNALIGNED_BARRIER.sub(lambda found: f"\tbar.warp.sync 0xffffffff; {found[0][1:]}", ptx)


_STORE = re.compile(
    r"^\t(?P<head>(?:@\S+\s+)?st\.[\w.:]*\.[bus](?P<bits>\d+)\s+\[[^\]]*\],)"
    r"(?P<sources>\s*\{[^};]*\}|[^,;]*)(?P<rest>[^;]*);",
    re.M,
)
_REGISTER = re.compile(r"%(rs|rd|r)_?\d+")
_WIDTHS = {"rs": 16, "r": 32, "rd": 64}


@_workaround("12.8", "13.0")
def narrowing_store(ptx: str) -> str:
    """A store from a wider register should write its low bits. If a float instruction wrote that
    register, ptxas converts the float to an integer instead. A mask hides the value's origin.
    13.3 and 13.5 compile the reproducer correctly."""
    return _STORE.sub(_masked, ptx)


def _masked(store: re.Match[str]) -> str:
    bits = int(store["bits"])
    masks: list[str] = []

    def low_bits(register: re.Match[str]) -> str:
        width, name = _WIDTHS[register[1]], f"%low{len(masks)}"
        if width <= bits:
            return register[0]
        masks.append(
            f".reg .b{width} {name}; and.b{width} {name}, {register[0]}, {(1 << bits) - 1};"
        )
        return name

    sources = _REGISTER.sub(low_bits, store["sources"])
    masked = f"{store['head']}{sources}{store['rest']};"
    return f"\t{{ {' '.join(masks)} {masked} }}" if masks else store[0]


_SELECT = re.compile(r"^\tselp\.[bsuf]64\s+(%\w+), (%\w+), (%\w+), (%\w+);", re.M)


@_workaround("12.8", "13.0", "13.3", "13.5")
def select_64_bit(ptx: str) -> str:
    """A select between two 64-bit parameters, on a comparison of their low words, loses the high
    word. So each half is selected separately, as the GPU does in any case."""
    return _SELECT.sub(_select_by_halves, ptx)


def _select_by_halves(select: re.Match[str]) -> str:
    result, first, second, condition = select.groups()
    return (
        f"\t{{ .reg .b32 low, high, low2, high2; mov.b64 {{low, high}}, {first};"
        f" mov.b64 {{low2, high2}}, {second}; selp.b32 low, low, low2, {condition};"
        f" selp.b32 high, high, high2, {condition}; mov.b64 {result}, {{low, high}}; }}"
    )


_ASSIGNMENT = re.compile(r"^\t(?!ld|atom)[a-z][\w.:]*\s+(%\w+),([^;]*);", re.M)
_APPROXIMATION = re.compile(
    r"^\t(?P<head>\w+\.approx(?:\.ftz)?\.f(?P<bits>32|64)\s[^;]*, )(?P<last>[%\w]+);", re.M
)


@_workaround("13.0", "13.5")
def folded_approximation(ptx: str) -> str:
    """ptxas evaluates `ex2.approx` and the like of a constant itself, to other bits than the GPU
    gives. A result would then depend on which loops were unrolled. So such an operand gets a zero
    that ptxas cannot see, in an exclusive or."""
    if not _APPROXIMATION.search(ptx):
        return ptx
    users, assigned = defaultdict(list), set()
    for result, operands in _ASSIGNMENT.findall(ptx):
        assigned.add(result)
        for source in re.findall(r"%\w+", operands):
            users[source].append(result)
    pending = [name for name in users if name not in assigned]
    constants = set(assigned)
    while pending:
        found = constants.intersection(users[pending.pop()])
        constants -= found
        pending += found

    def hidden(match: re.Match[str]) -> str:
        head, bits, last = match.groups()
        if last.startswith("%") and last not in constants:
            return match[0]
        return (
            f"\t{{ .reg .b32 size; .reg .b{bits} operand; mov.b32 size, %dynamic_smem_size;"
            f" shr.u32 size, size, 31; cvt.u{bits}.u32 operand, size;"
            f" xor.b{bits} operand, operand, {last}; {head}operand; }}"
        )

    return _APPROXIMATION.sub(hidden, ptx)


@_workaround("13.0")
def remote_64_bit_atomic(kernel: ir.Kernel) -> set[ir.Op]:
    """ptxas turns a 64-bit atomic min, max, and, or or xor on another block's shared memory into a
    plain load and store, which loses updates. These are emitted as compare-and-swap loops.
    The SASS has that load and store in 12.8, 13.3 and 13.5 too."""
    return {
        op
        for op in kernel.body.walk()
        if op.name == "gpu.atomic"
        and op.attributes["operation"] in ("min", "max", "and", "or", "xor")
        and op.operands[0].type is ir.CLUSTER
        and op.result.type.bits == 64
    }


_FINISHED = math.inf


@_workaround("12.8", "13.0", "13.3", "13.5")
def wgmma_operand_reuse(kernel: ir.Kernel) -> set[ir.Op]:
    """ptxas keeps a wgmma's A fragment in its registers until the wait, but not into a loop's next
    iteration, which loads the next fragment into the same ones. So an MMA that may still be running
    at the end of the loop that makes its fragment is followed at once by its `drain`."""
    found = set()
    for loop in (op for op in kernel.body.walk() if op.name in ("for", "loop", "recursion")):
        ops = list(loop.body.walk())
        made = {value for op in ops for value in op.results}
        made.update(value for op in (loop, *ops) for part in op.regions for value in part.arguments)
        for mma in (op for op in ops if has_trait(op, "async_mma")):
            # Of a wgmma's operands, only the registers of an A fragment are u32.
            if not made.isdisjoint(value for value in mma.operands if value.type is ir.U32):
                jumps: dict[ir.Op, float] = {}
                _least_age(loop.body, mma, _FINISHED, jumps)
                if jumps.get(loop, _FINISHED) < _FINISHED:
                    found.add(mma)
    return found


def _least_age(region: ir.Region, mma: ir.Op, age: float, jumps: dict[ir.Op, float]) -> float:
    """The fewest commit groups that can have followed `mma`'s at the end of `region`, or
    `_FINISHED` if every path has waited for it. `jumps` gets the same for each jump's target."""
    for op in region.ops:
        if op is mma:
            age = 0
        elif has_trait(op, "mma_commit"):
            age += 1
        elif has_trait(op, "mma_wait") and age >= op.attributes["pending"]:
            age = _FINISHED
        elif op.name == "if":
            age = min(_least_age(side, mma, age, jumps) for side in op.regions)
        elif op.regions:
            _least_age(op.body, mma, age, jumps)
            later = jumps.get(op, _FINISHED)
            if op.name != "scope" and later < age:
                _least_age(op.body, mma, later, jumps)
            age = later if op.name == "scope" else min(age, later)
        elif op.target is not None:
            jumps[op.target] = min(jumps.get(op.target, _FINISHED), age)
            age = age if op.name == "recurse" else _FINISHED
        elif op.name == "return":
            age = _FINISHED
    return age
