"""Arrays and grids beyond 2^31 and 2^32."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

LENGTH = 2**32 + 1000
SHAPE = (70_000, 65_000)
EDGES = (0, 2**31 - 100, 2**32 - 100, LENGTH - 200)
PRIME = 251

pytestmark = pytest.mark.usefixtures("much_gpu_memory")

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def zeros(shape, device):
    """On the host, only the pages that are touched take any memory."""
    return np.zeros(shape, np.uint8) if device == "cpu" else rt.zeros(shape, ox.u8)


def launch_and_wait(kernel, device, *args):
    kernel.configure(1, 1, device=rt.device(device))(*args)
    rt.synchronize()


@ox.kernel
def poke(x, at, value: int):
    x[at] = value


@on_both
def test_far_elements_of_a_line(device):
    x = zeros(LENGTH, device)
    places = [2**31 - 1, 2**31, 2**32 + 7, -1, -(2**31) - 5, -(2**32) - 9, -LENGTH]
    for value, at in enumerate(places, 1):
        launch_and_wait(poke, device, x, at, value)
    found = [np.asarray(x[at % LENGTH :][:1])[0] for at in places]
    assert found == list(range(1, len(places) + 1))
    for at in (LENGTH, -LENGTH - 1, 2**33 + 5):
        with pytest.raises(IndexError, match=f"index {at} is out .* axis 0 with length {LENGTH} "):
            launch_and_wait(poke, device, x, at, 1)


@on_both
def test_far_elements_of_a_matrix(device):
    x = zeros(SHAPE, device)
    places = [(33_100, 5), (66_100, 64_999), (-1, -2), (-2, 0)]
    for value, at in enumerate(places, 1):
        launch_and_wait(poke, device, x, at, value)
        launch_and_wait(poke, device, x.T, (7, at[0]), 10 * value)
    for value, (row, col) in enumerate(places, 1):
        line = np.asarray(x[row])
        assert (line[col], line[7], np.count_nonzero(line)) == (value, 10 * value, 2)
    with pytest.raises(IndexError, match=f"index {2**32} is out .* axis 1 with length 65000 "):
        launch_and_wait(poke, device, x, (0, 2**32), 1)


@ox.kernel
def number_1d(out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] += 1 + i % PRIME


@ox.kernel
def number_in_strides(out: ox.Disjoint):
    for i in ox.grid_stride(len(out)):
        out[i] += 1 + i % PRIME


@ox.kernel
def number_2d(out: ox.Disjoint):
    row, col = ox.index_2d()
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] += 1 + (row * out.shape[1] + col) % PRIME


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "shape", "threads"),
    [(number_1d, LENGTH, LENGTH), (number_in_strides, LENGTH, 2**20), (number_2d, SHAPE, SHAPE)],
    ids=["index", "grid_stride", "index_2d"],
)
def test_each_element_has_one_owner(kernel, shape, threads):
    out = rt.zeros(shape, ox.u8)
    kernel.over(threads)(out)
    flat = out.reshape(-1)
    for start in (*EDGES, out.size - 200):
        expected = 1 + np.arange(start, start + 200) % PRIME
        assert_array_equal(flat[start : start + 200].to_numpy(), expected)


@pytest.mark.gpu
def test_the_index_of_a_thread_in_22_million_blocks():
    @ox.kernel
    def note_last(out, wrong):
        i = ox.index()
        if i < 0 or i != ox.block_idx.x * ox.block_dim.x + ox.thread_idx.x or i != ox.grid.rank:
            wrong[0] = 1
        if ox.thread_idx.x == 255:
            out[ox.block_idx.x] = i

    out, wrong = rt.zeros(22_000_000, ox.i64), rt.zeros(1, ox.i32)
    note_last[len(out), 256](out, wrong)
    assert np.array_equal(out.to_numpy(), np.arange(len(out)) * 256 + 255)
    assert wrong.item() == 0


@pytest.mark.gpu
def test_a_fault_names_a_thread_beyond_2_to_the_32():
    @ox.kernel
    def unguarded(out: ox.Disjoint):
        i = ox.index()
        if i <= len(out):
            out[i] = 1

    unguarded.over(LENGTH + 1, block=256)(rt.empty(LENGTH, ox.u8))
    block, thread = divmod(LENGTH, 256)
    place = rf"block \({block}, 0, 0\), thread \({thread}, 0, 0\)"
    with pytest.raises(IndexError, match=f"index {LENGTH} is out .* length {LENGTH} .*{place}"):
        rt.synchronize()
