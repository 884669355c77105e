"""Works round faults of the assembler, which is also part of the driver.

LLVM would undo any of these changes, so they are made to the finished PTX.
"""

import math
import re
from collections import Counter, defaultdict

from oxide import ir

_STORE = re.compile(
    r"^\t(?P<head>(?:@\S+\s+)?st\.[\w.:]*\.[bus](?P<bits>\d+)\s+\[[^\]]*\],)"
    r"(?P<sources>\s*\{[^};]*\}|[^,;]*)(?P<rest>[^;]*);",
    re.M,
)
_SELECT = re.compile(r"^\tselp\.[bsuf]64\s+(%\w+), (%\w+), (%\w+), (%\w+);", re.M)
_UNALIGNED_BARRIER = re.compile(r"^\tbarrier\.(?:sync|red\.\w+\.\w+)\s", re.M)
_WAIT = re.compile(r"^\twgmma\.wait_group\.sync\.aligned \d+;", re.M)
_BLOCK = re.compile(
    r"^(?:\$L__(?P<label>BB\w+)|// %bb\.\d+):(?P<comments>.*\n(?: +//.*\n)*)"
    r"(?P<code>(?:(?!\$L__BB|// %bb\.).*\n)*)",
    re.M,
)
_DECREMENT = re.compile(r"\badd\.s\d+\s+(%\w+), (%\w+), -\d+;")
_CARRYING = re.compile(r"\b(?:add|sub|mov|cvt)(?:\.[bsu]\d+)+\s+(%\w+), (%\w+)")
_ORDER = re.compile(r"\bsetp\.[lg][te]\.[su]\d+\s+%\w+, (\S+), (\S+);")
_WIDE = re.compile(r"%rd\d+\b")
_SETTING = re.compile(r"^\t[a-z][\w.:]*\s+(%rd\d+),(.*)", re.M)
_JUMP = re.compile(r"^(?:\t(?:@\S+ )?(?:bra|brx|ret)\b|\t?\$L_brx|\})", re.M)
_ROLLED = '\t.pragma "nounroll";\n'
_REGISTER = re.compile(r"%(rs|rd|r)_?\d+")
_WIDTHS = {"rs": 16, "r": 32, "rd": 64}


def work_round_faults(ptx: str) -> str:
    ptx = _keep_falling_loops_rolled(_merge_by_halves(ptx))
    ptx = _UNALIGNED_BARRIER.sub(_after_its_warp, _WAIT.sub(_ending_its_block, ptx))
    return _SELECT.sub(_halved, _STORE.sub(_masked, ptx))


def _after_its_warp(barrier: re.Match[str]) -> str:
    """If a warp comes to such a barrier in parts, as after some lanes have spun, other warps may
    pass one barrier too many, with CUDA 13.0. All its lanes must come in any case."""
    return f"\tbar.warp.sync 0xffffffff; {barrier[0].lstrip()}"


def _ending_its_block(wait: re.Match[str]) -> str:
    """Where the assembler joins two conversions of a wgmma's results into one, it may schedule that
    ahead of the wait, in CUDA 13.0 to 13.5 at least. It moves nothing over a branch that it cannot
    see is never taken."""
    return (
        f"{wait[0]} {{ .reg .pred none; .reg .b32 lanes; AGAIN: activemask.b32 lanes;"
        " setp.eq.u32 none, lanes, 0; @none bra.uni AGAIN; }"
    )


def _merge_by_halves(ptx: str) -> str:
    """Where paths give a 64-bit register different values, the assembler may make that a choice in
    its uniform registers, and there it loses the high word. So such values cross from one block to
    the next in halves. A register that is set once and then only stepped is no such choice."""
    choices = Counter(
        name for name, rest in _SETTING.findall(ptx) if name not in _WIDE.findall(rest)
    )
    merged = {name for name, count in choices.items() if count > 1}
    if not merged:
        return ptx

    def bracket(block: re.Match[str]) -> str:
        code = block["code"]
        names = sorted(merged.intersection(_WIDE.findall(code)))
        start = len(_ROLLED) * code.startswith(_ROLLED)
        jump = _JUMP.search(code, code.rfind("// end inline asm") + 1)
        end = jump.start() if jump else len(code)
        join = "".join(f"\tmov.b64 {name}, {{{name}_low, {name}_high}};\n" for name in names)
        split = "".join(f"\tmov.b64 {{{name}_low, {name}_high}}, {name};\n" for name in names)
        head = block[0].removesuffix(code)
        return head + code[:start] + join + code[start:end] + split + code[end:]

    halves = ", ".join(f"{name}_low, {name}_high" for name in sorted(merged))
    return _BLOCK.sub(bracket, ptx).replace("// %bb.0:", f"\t.reg .b32 {halves};\n// %bb.0:")


def _keep_falling_loops_rolled(ptx: str) -> str:
    """In unrolling a loop that counts down, the assembler takes its limit for a lower one. That is
    wrong for `while 0 <= i < 100`, which LLVM tests as one unsigned comparison with 100."""
    headers: dict[str, int] = {}
    bodies: dict[str, str] = defaultdict(str)
    for block in _BLOCK.finditer(ptx):
        if "Inner Loop Header" in block["comments"]:
            headers[block["label"]] = block.start("code")
            bodies[block["label"]] += block["code"]
        elif loop := re.search(r"in Loop: Header=(\w+)", block["comments"]):
            bodies[loop[1]] += block["code"]
    for label, start in reversed(headers.items()):
        falling = {name for pair in _DECREMENT.findall(bodies[label]) for name in pair}
        for result, source in _CARRYING.findall(bodies[label]) * 2:
            if source in falling:
                falling.add(result)
        if not falling.isdisjoint(name for pair in _ORDER.findall(bodies[label]) for name in pair):
            ptx = ptx[:start] + _ROLLED + ptx[start:]
    return ptx


def _halved(select: re.Match[str]) -> str:
    """Choosing between two 64-bit parameters by comparing their low words loses the high word, in
    CUDA 13.0 to 13.5 at least. The GPU chooses each half separately in any case."""
    result, first, second, condition = select.groups()
    return (
        f"\t{{ .reg .b32 low, high, low2, high2; mov.b64 {{low, high}}, {first};"
        f" mov.b64 {{low2, high2}}, {second}; selp.b32 low, low, low2, {condition};"
        f" selp.b32 high, high, high2, {condition}; mov.b64 {result}, {{low, high}}; }}"
    )


def _masked(store: re.Match[str]) -> str:
    """A store from a wider register should write its low bits. If a float instruction filled that
    register, CUDA 13.0 converts the float to an integer instead. A mask hides its origin."""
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


_WAIT2 = re.compile(r"wgmma\.wait_group\.sync\.aligned ([0-9]+);")
_FINISHED = math.inf


def outrun_products(kernel: ir.Kernel) -> set[ir.Op]:
    """Those that may be unfinished at the end of a pass, in a loop that makes their operand."""
    found = set()
    for loop in (op for op in kernel.body.walk() if op.name in ("for", "loop", "recursion")):
        ops = list(loop.body.walk())
        made = {value for op in ops for value in op.results}
        made.update(value for op in (loop, *ops) for part in op.regions for value in part.arguments)
        for op in ops:
            # Of a wgmma's operands, only a left one in registers is of this type.
            registers = [value for value in op.operands if value.type is ir.U32]
            if "wgmma.mma" in op.attributes.get("template", "") and not made.isdisjoint(registers):
                jumps: dict[ir.Op, float] = {}
                _follow(loop.body, op, _FINISHED, jumps)
                if jumps.get(loop, _FINISHED) < _FINISHED:
                    found.add(op)
    return found


def _follow(region: ir.Region, product: ir.Op, age: float, jumps: dict[ir.Op, float]) -> float:
    """The least age of `product` at the region's end: how many groups have followed its own.

    `jumps` gets the least at the jumps to each target.
    """
    for op in region.ops:
        template = op.attributes.get("template", "")
        if op is product:
            age = 0
        elif "wgmma.commit_group" in template:
            age += 1
        elif (wait := _WAIT2.fullmatch(template)) and age >= int(wait[1]):
            age = _FINISHED
        elif op.name == "if":
            age = min(_follow(side, product, age, jumps) for side in op.regions)
        elif op.regions:
            _follow(op.body, product, age, jumps)
            later = jumps.get(op, _FINISHED)
            if op.name != "scope" and later < age:
                _follow(op.body, product, later, jumps)
            age = later if op.name == "scope" else min(age, later)
        elif op.target is not None:
            jumps[op.target] = min(jumps.get(op.target, _FINISHED), age)
            age = age if op.name == "recurse" else _FINISHED
        elif op.name == "return":
            age = _FINISHED
    return age
