"""Where each shared allocation lies in the block's one piece of shared memory."""

from dataclasses import dataclass

from oxide.ir.nodes import Kernel, Op

_DYNAMIC_ALIGN = 16
_BOX_ALIGN = 128


@dataclass(frozen=True)
class SharedLayout:
    """Offsets in bytes. The launch's dynamic shared memory starts at `size`."""

    offsets: dict[Op, int]
    size: int
    align: int
    """What the address of the whole must be a multiple of."""


def shared_layout(kernel: Kernel) -> SharedLayout:
    """Place the most strictly aligned allocations first, which wastes the least."""
    ops = list(kernel.body.walk())
    # TMA may copy to or from any allocation or the dynamic part, unless it moves only tiles.
    has_boxes = any(op.name == "gpu.tensor_map" and not op.attributes["swizzle"] for op in ops)
    least = _BOX_ALIGN if has_boxes else 1
    aligns = {op: max(op.attributes["align"], least) for op in ops if op.name == "gpu.shared"}
    pools: dict[object, list[Op]] = {}
    for op in sorted(aligns, key=lambda op: -aligns[op]):
        pools.setdefault(op.attributes.get("pool", op), []).append(op)
    offsets: dict[Op, int] = {}
    end = 0
    for pool in pools.values():
        start = end + -end % aligns[pool[0]]
        offsets |= dict.fromkeys(pool, start)
        end = start + max(op.attributes["bytes"] for op in pool)
    dynamic_align = max(least, _DYNAMIC_ALIGN)
    return SharedLayout(offsets, end + -end % dynamic_align, max([dynamic_align, *aligns.values()]))
