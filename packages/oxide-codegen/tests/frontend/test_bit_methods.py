"""`bit_length`, `bit_count` and `np.bitwise_count`."""

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees, in_kernel

DTYPES = [ox.i8, ox.i16, ox.i32, ox.i64, ox.u8, ox.u16, ox.u32, ox.u64]


def test_on_every_dtype():
    @ox.kernel
    def count(arrays, counting: ox.Array, out: ox.Mut):
        i = ox.index()
        for n, x in enumerate(arrays):
            # As an index too, which raises if it comes of a signed number that has wrapped.
            out[n, i, 0] = counting[x[i].bit_length()]
            out[n, i, 1] = counting[x[i].bit_count()]
            out[n, i, 2] = np.bitwise_count(x[i])

    arrays = []
    for dtype in DTYPES:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        drawn = np.random.default_rng(0).integers(low, high, 25, dtype)
        arrays.append(np.array([low, low + 1, max(low, -1), 0, 1, 64, high, *drawn], dtype))
    out = np.zeros((len(DTYPES), 32, 3), np.int64)
    count[1, 32](tuple(arrays), np.arange(65), out)
    assert out.tolist() == [
        [[int(v).bit_length(), v.bit_count(), np.bitwise_count(v)] for v in x] for x in arrays
    ]


def test_on_python_numbers():
    def both(n):
        return n.bit_length(), n.bit_count()

    agrees(both, 0, 1, -1, -255, 2**63 - 1, -(2**63), True, False)
    agrees(lambda u: both(int(u)), ox.u64(2**64 - 1), ox.u64(2**63))
    agrees(lambda n: both(n if n > 9 else -300), 5, 10)
    agrees(lambda n: np.bitwise_count(n), -5, -(2**63))


def test_on_a_number_whose_type_depends_on_the_path():
    found = [in_kernel(lambda x: min(x, -3).bit_length(), ox.i8(v)) for v in (-128, 5)]
    assert found == ["8", "2"]


@pytest.mark.parametrize("name", ["bit_length", "bit_count"])
def test_bits_that_an_int_has_lost_raise(name):
    with pytest.raises(OverflowError):
        in_kernel(lambda n: getattr(n * n, name)(), 2**40)
