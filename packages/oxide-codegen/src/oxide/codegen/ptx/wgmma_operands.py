"""Finds the wgmmas whose left operand a loop would overwrite while they are reading it.

The assembler keeps an operand's registers until the wait for its product, but not into a loop's
next pass, where it puts the next operand in the same ones.
"""

import math
import re

from oxide import ir

_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned ([0-9]+);")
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
        elif (wait := _WAIT.fullmatch(template)) and age >= int(wait[1]):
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
