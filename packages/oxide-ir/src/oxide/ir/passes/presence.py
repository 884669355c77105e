"""Finds the collectives that no thread can miss, which then need not count their members."""

import functools

from oxide.ir.analysis import block_uniformity
from oxide.ir.nodes import Constant, Kernel, Value
from oxide.ir.types import BOOL


def decide_presence(kernel: Kernel) -> None:
    """Put a constant in place of each use of a `gpu.is_whole`."""
    ops = list(kernel.body.walk())
    uniformity = functools.cache(functools.partial(block_uniformity, kernel))
    answers: dict[Value, Value] = {
        op.result: Constant(BOOL, int(op not in uniformity(op.attributes.get("lanes")).divergent))
        for op in ops
        if op.name == "gpu.is_whole"
    }
    for op in ops:
        op.operands = [answers.get(operand, operand) for operand in op.operands]
        # It has served its purpose, and would keep equal values from being merged.
        op.attributes.pop("alike", None)
