"""Finds the collectives that no thread can miss, which then need not count their members."""

from oxide.ir.analysis import block_uniformity
from oxide.ir.nodes import Constant, Kernel, Value
from oxide.ir.types import BOOL


def decide_presence(kernel: Kernel) -> None:
    """Put a constant in place of each use of a `gpu.is_whole`."""
    questions = [op for op in kernel.body.walk() if op.name == "gpu.is_whole"]
    if not questions:
        return
    divergent = block_uniformity(kernel).divergent
    answers: dict[Value, Value] = {
        op.result: Constant(BOOL, int(op not in divergent)) for op in questions
    }
    for op in kernel.body.walk():
        op.operands = [answers.get(operand, operand) for operand in op.operands]
