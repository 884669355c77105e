"""Block coarsening: tiles of whole blocks, in kernels with shared memory and barriers."""

import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir

from .both_ways import BothWays, View, outcome
from .test_same_results import is_coarsened, numbers
from .test_tiles import accesses, compiled, empty

SIDE = 8


def tiled_product(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    left = ox.shared((SIDE, SIDE), ox.f32)
    right = ox.shared((SIDE, SIDE), ox.f32)
    (rows, cols), depth = out.shape, a.shape[1]
    r, c = ox.index_2d()
    x, y = ox.thread_idx.x, ox.thread_idx.y
    total = 0.0
    for first in range(0, depth, SIDE):
        left[y, x] = a[r, first + x] if r < rows and first + x < depth else 0.0
        right[y, x] = b[first + y, c] if first + y < depth and c < cols else 0.0
        ox.block.sync()
        for k in range(SIDE):
            total += left[y, k] * right[k, x]
        ox.block.sync()
    if r < rows and c < cols:
        out[r, c] = total


def test_a_row_of_blocks_shares_one_copy_of_its_tile():
    build = compiled(tiled_product, *(empty(1024, 1024) for _ in range(3)), block=(SIDE, SIDE))
    assert (build.tile, build.physical_block) == ((4, 4, 1), (SIDE, SIDE, 1))
    sizes = [
        op.attributes["bytes"] for op in ir.parse(build.ir).body.walk() if "bytes" in op.attributes
    ]
    assert sizes == [4 * SIDE * SIDE * 4] * 2
    # Eight elements come from global memory, before the loop and an iteration early.
    assert accesses(build, "load") == {4: 2 * 8}
    assert accesses(build, "load", ir.SHARED) == {16: 2 * SIDE}


@pytest.mark.slow
def test_blocks_beyond_the_grid_write_nothing():
    kernel = BothWays(tiled_product)
    for grid, rows, cols, depth in ((5, 9), 70, 33, 20), ((3, 2), 100, 100, 8), ((1, 1), 8, 3, 1):
        shapes = (rows, depth), (depth, cols), (rows, cols)
        arrays = [View(numbers(n, 128), (..., slice(m))) for n, m in shapes]
        assert type(kernel.agree([grid, (SIDE, SIDE)], *arrays)) is list
    assert is_coarsened(kernel)


@pytest.mark.slow
def test_a_launch_that_fails_a_check_is_left_alone_and_raises():
    kernel, launch = BothWays(tiled_product), [(4, 4), (SIDE, SIDE)]
    assert type(kernel.agree(launch, numbers(32, 16), numbers(16, 32), numbers(32, 32))) is list
    assert type(kernel.agree(launch, numbers(31, 16), numbers(16, 32), numbers(32, 32))) is str
    assert [bool(build.tile) for build in kernel.builds] == [True, False]
    assert "this check may fail" in kernel.builds[1].not_coarsened


@pytest.mark.slow
def test_a_bundle_has_the_tile(tmp_path):
    kernel, path = ox.kernel(tiled_product, block=(SIDE, SIDE), coarsen=True), tmp_path / "k.oxide"
    target = rt.default_device().arch if rt.default_device().is_gpu else "cpu"
    ox.build(path, {kernel: [(ox.spec(ox.f32, 2),) * 3]}, targets=[target])
    assert b"coarsened" in path.read_bytes()
    # Whole numbers, since a bundle for x86 has no FMA.
    arguments = [numbers(*shape).round() for shape in ((40, 16), (16, 72), (40, 72))]
    loaded, scalar = rt.load(path).tiled_product, ox.kernel(tiled_product, coarsen=False)
    expected = outcome(scalar[(9, 5), (SIDE, SIDE)], arguments)
    assert outcome(loaded.over((40, 72)), arguments) == expected


def own_contents(x, out):
    seen = ox.shared(256, ox.f32)  # Here.
    seen[ox.thread_idx.x] = x[ox.index() % len(x)]
    ox.block.sync()
    out[0] = sum(seen[k] for k in range(len(x) % 256))


def leaving_early(x, out):
    seen = ox.shared(256, ox.f32)
    if ox.thread_idx.x >= len(x):
        return
    seen[ox.thread_idx.x] = 1
    ox.block.sync()  # Here.
    out[ox.block_idx.x % 2] = sum(seen[k] for k in range(256))


@pytest.mark.parametrize(
    ("function", "reason"),
    [(own_contents, "no shared memory in common"), (leaving_early, "may not all reach")],
)
def test_a_kernel_that_is_left_alone_has_the_reason_and_the_line(function, reason):
    build = compiled(function, empty(2**22), empty(2**22), block=256)
    assert build.tile is None
    assert reason in build.not_coarsened
    line = int(build.not_coarsened.rstrip(")").rpartition(":")[2])
    with open(__file__) as file:
        assert file.readlines()[line - 1].endswith("# Here.\n")
