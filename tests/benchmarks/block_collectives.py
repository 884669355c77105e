"""A loop that does little but a block's collective. `block_collectives.cu` has the same in CUB."""

import operator

import oxide.lang as ox

BLOCKS = (128, 256, 512, 1024)


def repeat(x: ox.Array, out: ox.Disjoint, passes: int, collective: ox.Const[str]):
    i = ox.index()
    value, total = x[i], x.dtype.type(0)
    for _ in range(passes):
        total += getattr(ox.block, collective)(operator.add, value)
        value += 1
    out[i] = total


KERNELS = {block: ox.kernel(block=block)(repeat) for block in BLOCKS}
