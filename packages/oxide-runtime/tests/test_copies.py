import asyncio
import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.runtime as rt
from oxide.runtime import transfer

PLACES = {
    "device": rt.asarray,
    "host": np.array,
    "cpu": lambda x: rt.asarray(x, "cpu"),
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}
DTYPES = ["u1", "i2", "f4", "c16", "S3", np.dtype([("a", "f8"), ("b", "i2", 3)], align=True)]


def random_array(random, shape, dtype):
    dtype = np.dtype(dtype)
    data = random.integers(1, 60, np.prod(shape, dtype=int) * dtype.itemsize, "u1")
    return data.view(dtype).reshape(shape)


def random_view(random, shape):
    """The shape of an array, and a function that cuts a view of `shape` from such an array."""
    order, key = random.permutation(len(shape)), []
    for axis in order:
        step, start = random.choice([1, 1, 1, -1, 2, -3]), random.choice([0, 0, 1])
        key.append((start + shape[axis] * abs(step), slice(start, None), slice(None, None, step)))

    def cut(x):
        x = x[(*(part[1] for part in key), ...)][(*(part[2] for part in key), ...)]
        return x.transpose(np.argsort(order))

    return tuple(int(part[0]) for part in key), cut


@pytest.mark.parametrize("source_place", PLACES)
@pytest.mark.parametrize("target_place", PLACES)
def test_any_two_layouts_and_gaps_stay_untouched(target_place, source_place):
    random = np.random.default_rng(0)
    for trial in range(60):
        shape = tuple(random.choice([0, 1, 2, 3, 4, 4, 8, 8], random.integers(4)).tolist())
        narrow = tuple(n if random.integers(5) else 1 for n in shape[random.integers(2) :])
        (outer, cut), (source_outer, cut_source) = (random_view(random, s) for s in (shape, narrow))
        dtype = DTYPES[trial % len(DTYPES)]
        expected, values = (random_array(random, s, dtype) for s in (outer, source_outer))
        target, source = PLACES[target_place](expected), PLACES[source_place](values)
        if trial % 2:
            rt.copy(cut(target), cut_source(source))
        else:
            rt.copy_async(cut(target), cut_source(source)).synchronize()
        cut(expected)[...] = cut_source(values)
        assert_array_equal(np.asarray(target, dtype), expected)


@pytest.mark.parametrize("place", ["device", "host"])
@pytest.mark.parametrize("keys", [np.s_[1:, :-1], np.s_[:-1, 1:], np.s_[:, ::-1]])
def test_overlap_copies_the_old_values(place, keys):
    expected = np.arange(100_000)
    array = PLACES[place](expected)
    rt.copy(array[keys[0]], array[keys[1]])
    expected[keys[0]] = expected[keys[1]].copy()
    assert_array_equal(array, expected)


def test_a_view_of_many_blocks_is_transposed():
    x = np.random.default_rng(0).integers(0, 255, (4100, 4100), "u1")
    out = rt.empty(x.shape, x.dtype)
    rt.copy(out, rt.asarray(x).T)
    assert_array_equal(out, x.T)


def test_assignment_and_copy():
    array = rt.zeros((3, 4), "f4")
    array[:, 1], array[2] = 5, np.arange(4)
    saved = array.T.copy()
    array[0] = array[2, ::-1]
    assert array.to_numpy().tolist() == [[3, 2, 1, 0], [0, 5, 0, 0], [0, 1, 2, 3]]
    assert (saved.strides, saved.to_numpy()[:, 0].tolist()) == ((4, 16), [0, 5, 0, 0])


@pytest.mark.parametrize(
    ("target", "source", "error", "message"),
    [
        (np.zeros(3, "f4"), np.ones(3), TypeError, "float64 into one of float32"),
        (np.zeros(3), np.ones(4), ValueError, "broadcast"),
        (np.broadcast_to(0.0, 3), np.ones(3), ValueError, "read-only"),
        (rt.view(np.zeros(1)).broadcast_to(3), np.ones(3), ValueError, "share memory"),
        (np.zeros(3), [1, 2, 3], TypeError, "expected an array"),
    ],
)
def test_what_cannot_be_copied(target, source, error, message):
    with pytest.raises(error, match=message):
        rt.copy(target, source)


def test_a_copy_that_waits_raises_the_writers_fault(kernels):
    x = rt.zeros(4, "i4")
    kernels.fail()[1, 4, rt.Stream()](3, x)
    with pytest.raises(IndexError):
        rt.copy(np.zeros(4, "i4"), x)


def test_pinned_copies_do_not_wait_and_keep_their_source(kernels):
    x, slow = rt.zeros(1 << 16, "i4"), kernels.slow_fill()[1, 1]
    source, result = (rt.empty_pinned(x.shape, x.dtype) for _ in range(2))
    source[:] = 7
    slow(x[:1], 0)

    with rt.Stream():
        for _ in range(4):
            slow(x[:1], 0)
        rt.copy_async(x, source)
        end = rt.copy_async(result, x)
    assert not end.done
    del source
    gc.collect()
    for _ in range(4):
        rt.empty_pinned(x.shape, x.dtype)[:] = -1

    async def main():
        await end

    asyncio.run(main())
    assert (result == 7).all()


def test_managed_memory_is_shared_with_the_host(kernels):
    x = rt.empty_managed(4, "i4")
    x.as_numpy()[:] = 1
    kernels.slow_fill()[1, 1, rt.Stream()](x[:2], 5)
    shared = x[::-1].as_numpy()
    del x
    rt.synchronize()
    assert shared.tolist() == [1, 1, 5, 5]


@pytest.mark.gpu
def test_a_gpus_ordinary_memory_is_not():
    with pytest.raises(ValueError, match="empty_managed"):
        rt.zeros(1).as_numpy()


def test_out_of_pinned_memory():
    with pytest.raises(MemoryError, match="1,152,921,504,606,846,976 bytes"):
        rt.empty_pinned(2**60, "u1")
    assert rt.empty_pinned(3, "u1").shape == (3,)


@pytest.mark.gpu
@pytest.mark.parametrize("key", [..., np.s_[::-2]])
def test_a_peer_copy_on_one_gpu(kernels, key):
    source, target = rt.zeros(8, "i4"), rt.zeros(8, "i4")
    kernels.slow_fill()[1, 1, rt.Stream()](source, 4)
    transfer.send_from_peer(rt.view(target)[key], rt.view(source)[key], rt.Stream()._queue)
    assert target[key].to_numpy().tolist() == [4] * len(target[key])
    assert target.to_numpy().sum() == 4 * len(target[key])


@pytest.mark.gpu
def test_two_gpus(kernels):
    if len(rt.devices()) < 3:
        pytest.skip("needs two GPUs")
    first = rt.zeros(8, "i4", "cuda:0")
    kernels.slow_fill()[1, 1](first, 4)
    second = rt.asarray(first[::2], "cuda:1")
    kernels.increment("mut").over(4)(second, second)
    rt.copy(first[1::2], second)
    assert first.to_numpy().tolist() == [4, 5] * 4
