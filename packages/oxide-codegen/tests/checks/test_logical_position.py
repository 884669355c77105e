"""After `gpu.logical_position`, a fault reports that logical thread: on the CPU, the lowest one."""

import re

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir

LOGICAL_BLOCK, BLOCK, TILE, GRID = (5, 3, 2), (4, 2, 1), (3, 2, 1), (4, 3, 4)
SHAPE = tuple(np.prod([GRID, BLOCK, TILE], axis=0)[::-1])


def name_logical_threads(kernel):
    """Turns the kernel's first `assert`, which stands for the operation, into it."""
    op = next(op for op in kernel.body.walk() if op.attributes.get("exception") == "AssertionError")
    op.name, op.attributes = "gpu.logical_position", {}
    op.operands = [*op.operands[1:], *(ir.Constant(ir.I64, n) for n in LOGICAL_BLOCK)]
    kernel.attributes |= {"tile": TILE, "block": BLOCK}
    kernel.parameters += [ir.Parameter(ir.I64) for _ in range(6)]


def tiled(at: ox.Array, table: ox.Array, out: ox.Mut):
    z, row, column = ox.index_3d()
    for step in range(6):
        x, y = column * 3 + step % 3, row * 2 + step // 3
        assert x < 0, f"{x} {y} {z}"
        out[z, y, x] = table[at[z, y, x]]


@pytest.fixture(scope="module")
def kernel():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ir.passes, "DEFAULT_PASSES", (name_logical_threads, *ir.passes.DEFAULT_PASSES)
        )
        yield ox.kernel(tiled)


def run(kernel, grid, at):
    out = np.zeros(SHAPE)
    kernel[tuple(np.multiply(grid, TILE).tolist()), BLOCK](at, np.ones(1), out)
    rt.synchronize()
    return out


def reported(kernel, places, grid=GRID):
    at = np.zeros(SHAPE, np.int32)
    for number, (x, y, z) in enumerate(places):
        at[z, y, x] = 100 + number
    with pytest.raises(IndexError) as caught:
        run(kernel, grid, at)
    return re.sub(r"\(kernel .* in tiled, ", "", str(caught.value))


def expected(number, place):
    block, thread = (tuple(part.tolist()) for part in np.divmod(place, LOGICAL_BLOCK))
    problem = f"index {100 + number} is out of bounds for axis 0 with length 1"
    return f"{problem} block {block}, thread {thread})"


def launch_order(place):
    block, thread = np.divmod(place, LOGICAL_BLOCK)
    return *block[::-1], *thread[::-1]


def test_one_fault(kernel, assembled):
    assert reported(kernel, [(43, 10, 3)]) == expected(0, (43, 10, 3))


def test_no_fault(kernel):
    assert run(kernel, GRID, np.zeros(SHAPE, np.int32)).all()


def test_the_cpu_reports_the_lowest(kernel):
    chance = np.random.default_rng(0)
    for _ in range(300):
        # Often close together, so that one physical thread meets several.
        reach = np.minimum(chance.choice([3, 12, 48]), SHAPE[::-1])
        corner = chance.integers(np.subtract(SHAPE[::-1], reach) + 1)
        places = list({tuple(corner + chance.integers(reach)) for _ in range(4)})
        allowed = places if rt.default_device().is_gpu else [min(places, key=launch_order)]
        assert reported(kernel, places) in [expected(places.index(p), p) for p in allowed]


def test_the_cpu_skips_blocks_that_cannot_be_lower(kernel):
    if rt.default_device().is_gpu:
        pytest.skip("a GPU runs every block")
    assert reported(kernel, [(7, 1, 0)], (2**26, 1, 1)) == expected(0, (7, 1, 0))
    assert reported(kernel, [(7, 1, 0)], (4, 3, 60_000)) == expected(0, (7, 1, 0))
