"""Where each shared allocation lies in the block's one piece of shared memory."""

from dataclasses import dataclass

from oxide.ir.nodes import Kernel, Op

_DYNAMIC_ALIGN = 16


@dataclass(frozen=True)
class SharedLayout:
    """Offsets in bytes. The launch's dynamic shared memory starts at `size`."""

    offsets: dict[Op, int]
    size: int


def shared_layout(kernel: Kernel) -> SharedLayout:
    """Place the most strictly aligned allocations first, which wastes the least."""
    allocations = [op for op in kernel.body.walk() if op.name == "gpu.shared"]
    offsets, end = {}, 0
    for op in sorted(allocations, key=lambda op: -op.attributes["align"]):
        offsets[op] = end + -end % op.attributes["align"]
        end = offsets[op] + op.attributes["bytes"]
    return SharedLayout(offsets, end + -end % _DYNAMIC_ALIGN)
