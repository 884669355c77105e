"""Warp specialisation: the producer and consumer roles of every Hopper kernel in the library."""

from collections.abc import Callable

import oxide.lang as ox

REGISTERS, MAX_REGISTERS = (56, 224), (40, 232)
"""Two ways to divide the register file: for the producer, and for each of two consumers."""
_MANY_CONSUMERS = {3: (32, 160), 4: (32, 112)}
"""The only useful division for so many."""
_WITH_TRANSFORM = 32, 208, 64
"""For the producer, each of two consumers, and a transform warpgroup."""


def warp_specialize(
    produce: Callable[[], None],
    consume: Callable[[int], None],
    registers: tuple[int, int] | None,
    producer_threads: int = 1,
    transform: Callable[[], None] | None = None,
) -> None:
    """Run `produce()` in the first threads of warpgroup 0, and `consume(i)` in warpgroup i + 1.

    The two sides talk through `ox.Pipeline`s, which the whole CTA must already have made. All that
    precedes this call overlaps the previous kernel, and so may not touch global memory. CTAs that
    share an SM cannot reallocate `registers`, and pass `None`. Any `transform()` runs in the last
    warpgroup, after two consumers.
    """
    consumers = ox.block.size // ox.warpgroup.size - 1 - (transform is not None)
    # A single consumer has all that it can address.
    shares: tuple[int, ...] | None = (
        None if registers is None or consumers == 1 else _MANY_CONSUMERS.get(consumers, registers)
    )
    if transform is not None:
        shares = _WITH_TRANSFORM
    ox.grid.wait_for_previous()
    if ox.warpgroup.index_in_block() == 0:
        if shares is not None:
            ox.warpgroup.set_registers(shares[0])
        # With no test, the compiler knows that whole warps produce, and drops their checks.
        if producer_threads == ox.warpgroup.size or ox.block.rank < producer_threads:
            produce()
    elif transform is not None and ox.warpgroup.index_in_block() > consumers:
        ox.warpgroup.set_registers(_WITH_TRANSFORM[2])
        transform()
    else:
        if shares is not None:
            ox.warpgroup.set_registers(shares[1])
        # The broadcast shows ptxas that the index is warp-uniform, so it uses uniform registers.
        consume(int(ox.warp.broadcast(ox.u32(ox.warpgroup.index_in_block() - 1), 0) % consumers))
