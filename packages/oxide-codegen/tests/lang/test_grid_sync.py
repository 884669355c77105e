"""`ox.grid.sync()`: a barrier for all the blocks of a cooperative launch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

SHIFT = 37


@ox.kernel
def rotate(x: ox.Mut, steps: int, first: int):
    """The threads from `first` on each have an element, which moves on by `SHIFT` at each step."""
    i = ox.grid.rank - first
    if not 0 <= i < len(x):
        return
    for _ in range(steps):
        value = x[i - SHIFT]
        ox.grid.sync()
        x[i] = value + 1
        ox.grid.sync()


def rotated(n, steps):
    return np.roll(np.arange(n), SHIFT * steps) + steps


@pytest.mark.parametrize(
    ("grid", "block", "n", "first"),
    [(1, 64, 64, 0), (4, 100, 400, 0), ((2, 3), (8, 8), 384, 0), (4, 64, 180, 40)],
    ids=["one block", "ragged warps", "two axes", "threads that return"],
)
def test_every_block_sees_the_others_writes(grid, block, n, first):
    x = rt.asarray(np.arange(n))
    for _ in range(3):
        rotate[grid, block](x, 5, first)
    assert_array_equal(x.to_numpy(), rotated(n, 15))


def test_launches_on_two_streams_have_a_barrier_each():
    streams, arrays = [rt.Stream(), rt.Stream()], [rt.asarray(np.arange(n)) for n in (192, 256)]
    for _ in range(4):
        for stream, x in zip(streams, arrays, strict=True):
            rotate[len(x) // 64, 64, stream](x, 200, 0)
    for x in arrays:
        assert_array_equal(x.to_numpy(), rotated(len(x), 800))


def test_a_grid_that_does_not_fit_is_refused():
    x = np.arange(64)
    with pytest.raises(rt.LaunchError, match=r"all 100000 must be resident .* is \d+"):
        rotate[100_000, 64](x, 1, 0)
    assert_array_equal(x, np.arange(64))


def test_a_block_that_has_ended_is_a_deadlock():
    with pytest.raises(rt.DeadlockError, match=r"test_grid_sync\.py:\d+ in rotate: 63 threads"):
        rotate.configure(2, 64, device=rt.device("cpu"))(np.arange(64), 1, 0)


@pytest.mark.gpu
@pytest.mark.torch
def test_graphs_that_run_at_once_have_a_barrier_each():
    torch = pytest.importorskip("torch")
    arrays = [torch.arange(n, device="cuda") for n in (192, 256)]
    graphs = [torch.cuda.CUDAGraph() for _ in arrays]
    for graph, x in zip(graphs, arrays, strict=True):
        rotate[len(x) // 64, 64](x, 0, 0)
        with torch.cuda.graph(graph):
            rotate[len(x) // 64, 64](x, 200, 0)
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
            graph.replay()
    torch.cuda.synchronize()
    for x in arrays:
        assert_array_equal(x.cpu().numpy(), rotated(len(x), 400))
