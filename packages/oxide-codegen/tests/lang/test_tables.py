"""Tables in constant memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

SQUARES = ox.ConstantTable([n * n for n in range(10)], ox.i32)


@ox.kernel
def look_up(table, keys: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = table[keys[i]]


@pytest.mark.parametrize("dtype", [np.bool_, ox.i8, ox.bf16, ox.f32, ox.u64, ox.c128, ">i4"])
def test_a_table_gives_what_its_array_would(dtype):
    values, keys = (np.arange(15) * 4 % 7).astype(dtype).reshape(3, 5).T, np.array([4, 0, -2, 1])
    table = ox.ConstantTable(values)

    @ox.kernel
    def gather(keys: ox.Array, out: ox.Mut):
        for i in range(len(keys)):
            out[i] = table[keys[i]]
            out[i, 0] = table[keys[i], 0]

    out = np.zeros((4, 3), table.dtype)
    gather[1, 1](keys, out)
    assert_array_equal(out, values[keys])
    assert_array_equal(table[keys], values[keys])
    assert (len(table), table.shape) == (5, (5, 3))


def test_it_is_in_constant_memory_and_its_index_is_checked():
    keys, out = np.array([3, -1]), np.zeros(2, np.int32)
    with rt.check():
        look_up[1, 32](SQUARES, keys, out)
    assert_array_equal(out, [9, 81])
    assert "ld.const" in look_up.compile(SQUARES, keys, out, target="sm_75").ptx
    with pytest.raises(IndexError, match=r"10 .* length 10"):
        look_up[1, 32](SQUARES, np.array([0, 10]), out)


def test_it_is_a_copy_and_a_new_one_is_never_mistaken_for_it():
    values, out = np.arange(4), np.zeros(1, np.int64)
    table = ox.ConstantTable(values)

    @ox.kernel
    def read(at: int, out: ox.Mut):
        out[0] = table[at]

    values += 10
    read[1, 1](2, out)
    assert out[0] == table[2] == 2
    table = ox.ConstantTable(values)
    read[1, 1](2, out)
    assert out[0] == 12
    for other in (table, ox.ConstantTable(values + 1), ox.ConstantTable(values.view(np.int32))):
        look_up[1, 1](other, np.array([2]), out)
        assert out[0] == other[2]
    with pytest.raises(ValueError, match="read-only"):
        table[:][0] = 1


def test_a_kernel_may_make_slice_iterate_and_choose_tables():
    @ox.kernel
    def mixed(power: ox.Const[int], out: ox.Disjoint):
        i = ox.index()
        made = ox.ConstantTable([n**power for n in range(10)], ox.i32)
        either = made if i % 2 else SQUARES
        out[i] = either[i], sum(made), sum(ox.load_vector(SQUARES[:], i, 4, fill=0))

    out, n = np.zeros((10, 3), np.int64), np.arange(10)
    mixed[1, 10](3, out)
    windows = [(n[at : at + 4] ** 2).sum() for at in n]
    assert_array_equal(out.T, [n ** (2 + n % 2), np.full(10, (n**3).sum()), windows])


def test_a_kernels_tables_share_64_kib():
    @ox.kernel
    def both(first, second, at: int, out: ox.Mut):
        out[0] = first[at] + second[at] + first[at - 1]

    first, out = ox.ConstantTable(np.arange(10_000), ox.i32), np.zeros(1, np.int32)
    both[1, 1](first, ox.ConstantTable(np.arange(6384), ox.i32), -1, out)
    assert out[0] == 9999 + 6383 + 9998
    with pytest.raises(ox.CompileError, match=r"65552 bytes .* 65536"):
        both[1, 1](first, ox.ConstantTable(np.arange(6385), ox.i32), -1, out)


@pytest.mark.parametrize(
    ("values", "error"),
    [([], ValueError), (3, ValueError), (["a"], TypeError), ([None], TypeError)],
)
def test_only_arrays_of_numbers_make_tables(values, error):
    with pytest.raises(error, match="a table"):
        ox.ConstantTable(values)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: SQUARES[:].fill(0), "read-only"),
        (lambda x: ox.ConstantTable(x), "before the launch"),
        (lambda x: ox.ConstantTable([x[0]]), "constant numbers"),
        (lambda x: ox.atomic.load(SQUARES[:], 0), "an argument or of a shared array"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(x: ox.Array):
        misuse(x)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32), target="sm_90a")
