"""What a kernel needs of its launch and of its own threads."""

from dataclasses import dataclass

from oxide.ir.nodes import Kernel


@dataclass(frozen=True)
class Requirements:
    """The strictest of the kernel's `gpu.require` operations."""

    index_dims: int
    """The launch must be 1 wide beyond this many axes."""
    every_thread: bool
    """Others would wait for ever for a thread that ended early, so a fault may not end one."""
    cooperative: bool
    """All blocks must be resident at once."""
    early_start: bool = False
    """The kernel itself waits for the stream's previous one, so it may start before that ends."""
    grid_barrier: bool = False
    """The launch must provide the words of `gpu.grid_barrier`."""


def requirements(kernel: Kernel) -> Requirements:
    """Collect the kernel's requirements."""
    stated = [op.attributes for op in kernel.body.walk() if op.name == "gpu.require"]

    def values(what: str) -> list[int]:
        return [requirement["value"] for requirement in stated if requirement["what"] == what]

    return Requirements(
        index_dims=min(values("index_dims"), default=3),
        every_thread=any(values("every_thread")),
        cooperative=any(values("cooperative")),
        early_start=any(values("early_start")),
        grid_barrier=any(values("grid_barrier")),
    )
