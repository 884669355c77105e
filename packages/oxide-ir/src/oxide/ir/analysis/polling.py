"""Which loops may be waiting for another thread."""

from oxide.ir.nodes import Kernel, Op


def polling_loops(kernel: Kernel) -> set[Op]:
    """The uncounted loops that read memory atomically, or sleep."""
    return {op for op in kernel.body.walk() if op.name == "loop" and _polls(op)}


def _polls(loop: Op) -> bool:
    return any(
        op.name == "gpu.sleep" or (op.name == "gpu.atomic" and op.results)
        for op in loop.body.walk()
    )
