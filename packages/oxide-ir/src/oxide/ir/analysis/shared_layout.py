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
    pools: dict[object, list[Op]] = {}
    for op in sorted(allocations, key=lambda op: -op.attributes["align"]):
        pools.setdefault(op.attributes.get("pool", op), []).append(op)
    offsets: dict[Op, int] = {}
    end = 0
    for pool in pools.values():
        start = end + -end % pool[0].attributes["align"]
        offsets |= dict.fromkeys(pool, start)
        end = start + max(op.attributes["bytes"] for op in pool)
    return SharedLayout(offsets, end + -end % _DYNAMIC_ALIGN)
