"""`sort`, `argsort` and `block_sort` against NumPy's stable sort, bit for bit."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.sorting import heuristics, radix
from oxide.kernels.sorting.keys import Elements, Indices

from .reference import A100, H100, T4, assert_same

DTYPES = [np.bool_, ox.u8, ox.i8, ox.f8e4m3, ox.f8e5m2, ox.i16, ox.u16, ox.f16, ox.bf16]
DTYPES += [ox.i32, ox.u32, ox.f32, ox.i64, ox.u64, ox.f64]
KINDS = "bits", "few", "sorted", "narrow", "equal"


def keys(shape, dtype, kind="bits", seed=0):
    """Any bits give NaNs of both signs with payloads. Few values give ties, and both zeros."""
    rng, size = np.random.default_rng(seed), np.prod(shape, dtype=int)
    if kind == "few":
        x = rng.choice([0.0, -0.0, 1, 3, 100, np.nan, -np.nan, np.inf, -np.inf], size)
        with np.errstate(all="ignore"):
            return x.astype(dtype).reshape(shape)
    if kind in ("narrow", "equal") or dtype is np.bool_:
        return (rng.integers(0, 100, shape) * (kind != "equal") // 2).astype(dtype)
    x = np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype)
    return (x[order_of(x)] if kind == "sorted" else x.copy()).reshape(shape)


def order_of(x, axis=-1, descending=False):
    with np.errstate(all="ignore"):
        numbers = x if x.dtype.kind in "biu" else x.astype(float)
    ranks = np.unique(numbers, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def assert_sorts(x, axis=-1, descending=False, key=None, numbers=None, given=None, **options):
    expected = order_of(x if key is None else numbers, axis, descending)
    options |= {"descending": descending, "key": key}
    given = x if given is None else given
    assert_same(np.asarray(ok.argsort(given, axis, **options)), expected)
    found = np.asarray(ok.sort(given, axis, **options))
    wanted = np.take_along_axis(x.ravel() if axis is None else x, expected, axis or 0)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert_same(*(array.view(f"u{x.itemsize}") for array in (found, wanted)))


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a short row has many rounds. Host arrays keep these plans out of the cache."""
    monkeypatch.setattr(heuristics, "RADIX_THREADS", 256)
    monkeypatch.setattr(heuristics, "MAX_TILE_ITEMS", 2048)


@pytest.mark.parametrize(("shape", "variant"), [((7, 45), "merge"), ((9001,), "radix")])
def test_nans_zeros_and_ties_keep_their_order_and_their_bits(shape, variant):
    for kind in KINDS[:2]:
        assert_sorts(keys(shape, ox.f32, kind), descending=True, variant=variant)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "variant"),
    [*itertools.product(DTYPES, ["merge", "radix"]), (ox.f16, "radix-ballots")],
)
def test_every_dtype_and_variant_under_the_checker(dtype, variant, small_tiles):
    descending = DTYPES.index(dtype) % 2 == 1
    for kind in KINDS:
        assert_sorts(keys((2, 4500), dtype, kind), descending=descending, variant=variant)
    if dtype in (ox.u8, ox.f16, ox.i64):
        with rt.Stream("cpu"), rt.check():
            assert_sorts(keys(4500, dtype), descending=descending, variant=variant)


LAYOUTS = [lambda x: x, lambda x: x.T, lambda x: x[::-1, :, ::2], lambda x: x.transpose(1, 0, 2)]


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.permutations([1, 5, 700]), st.integers(1, 5), st.data())
def test_any_axis_and_layout(limits, seed, data):
    shape = [data.draw(st.integers(limit // 4, limit + 2)) for limit in limits]
    x = data.draw(st.sampled_from(LAYOUTS))(keys(shape, ox.i16, KINDS[seed % 2], seed))
    axis = data.draw(st.sampled_from([None, 0, 1, -1]))
    assert_sorts(x, axis)
    if x.size and (axis is None or x.shape[axis] > 100):
        assert_sorts(x, axis, variant="radix")


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 3, 4, 9, 10, 33, 2304, 2305, 9216, 9217, 17_408, 17_409])
def test_the_lengths_at_which_the_plan_changes(length):
    assert_sorts(keys((3, length), ox.f32))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(400_000,), (21, 5000), (3, 30_000)])
def test_statuses_and_totals_are_reused_over_many_rounds_and_rows(shape, small_tiles):
    assert_sorts(keys(shape, ox.u16), variant="radix")


@pytest.mark.slow
def test_the_look_back_counts_beyond_its_bits():
    x = np.zeros(2**24 + 300_000, ox.u8)
    x[::1000] = 1
    assert_same(ok.sort(x), np.sort(x, kind="stable"))


def in_order(counters, digit):
    return radix._take_in_order(counters, [digit], True)[0]


def backwards(counters, digit):
    peers, lane = ox.warp.match_any(digit), ox.warp.rank
    before, after = (peers & (1 << lane) - 1).bit_count(), (peers >> lane + 1).bit_count()
    return in_order(counters, digit) + ox.u32(after) - ox.u32(before)


@pytest.fixture
def atomics(monkeypatch, small_tiles):
    """Sets the order in which lanes are served, and what is made of the verification's answer."""

    def model(take, verdict):
        monkeypatch.setattr(radix, "_take_in_any_order", take)
        for base in Elements, Indices:
            # No guard watches Oxide's own code, so only new classes get new kernels.
            class Items(base):
                verify, judge = base.follows, staticmethod(verdict)

                def follows(self, *arguments):
                    return self.judge(self.verify(*arguments))

            monkeypatch.setattr(heuristics, base.__name__, Items)

    return model


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ox.u32, ox.f32])
def test_atomics_that_serve_lanes_out_of_order_are_noticed(dtype, atomics):
    x = np.random.default_rng(0).integers(0, 60_000, 20_000).astype(dtype)
    x[::50], x[::70] = 0, -0.0
    atomics(backwards, bool)
    assert_sorts(x, variant="radix")
    atomics(backwards, lambda _: True)
    assert (ok.sort(x, variant="radix") != np.sort(x)).any()


@pytest.mark.slow
def test_atomics_that_serve_lanes_in_order_are_trusted(atomics):
    def required(is_right):
        assert is_right
        return True

    x = np.random.default_rng(0).normal(size=20_000).astype(ox.f32)
    atomics(in_order, required)
    assert_sorts(x, descending=True, variant="radix")
    x[5] = -0.0
    with pytest.raises(AssertionError):
        ok.sort(x, descending=True, variant="radix")


@pytest.mark.parametrize("variant", ["merge", pytest.param("radix", marks=pytest.mark.slow)])
def test_a_key_may_read_an_array_and_have_another_dtype(variant):
    x, table = keys(5000, ox.u8), keys(256, ox.f64, "few")
    assert_sorts(x, key=lambda v: table[v], numbers=table[x], variant=variant)


def test_empty_input_and_a_single_number():
    for shape in (0,), (3, 0), (0, 3):
        assert_sorts(np.zeros(shape, ox.f32))
    assert_same(ok.argsort(np.array(5)), np.argsort(np.array(5)))
    assert_same(ok.sort(np.array(5), None), np.array([5]))


def test_out_may_be_the_input():
    x = rt.asarray(host := keys((7, 45), ox.f32, "narrow"))
    assert ok.sort(x, descending=True, out=x) is x
    assert_same(x.to_numpy(), np.sort(host)[:, ::-1])


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (np.exceptions.AxisError, lambda x: ok.sort(x, 1)),
        (np.exceptions.AxisError, lambda x: ok.sort(x[0, ...])),
        (TypeError, lambda x: ok.sort(x, 0.0)),
        (TypeError, lambda x: ok.sort(x * 1j)),
        (TypeError, lambda x: ok.sort(x, key=3)),
        (TypeError, lambda x: ok.sort(x, key=lambda v: (v, v))),
        (ValueError, lambda x: ok.argsort(x, out=np.zeros(300, ox.u8))),
        (ValueError, lambda x: ok.argsort(np.broadcast_to(x[:1], 2**32 + 1))),
    ],
)
def test_bad_arguments(error, call):
    with pytest.raises(error):
        call(np.zeros(300, ox.f32))


@pytest.mark.parametrize("device", [H100, A100, T4])
@pytest.mark.parametrize("dtype", [ox.u8, ox.f32, ox.i64])
def test_the_workspace_is_one_copy_of_keys_and_values(device, dtype):
    size, itemsize = 2**26, np.dtype(dtype).itemsize
    flat, wide = rt.placeholder(size, dtype), rt.placeholder((4, size // 4), dtype)
    for x, axis in (flat, 0), (flat[::-1], 0), (wide, 1), (wide.T, 0), (wide.T, None):
        for function, each in (ok.sort, itemsize), (ok.argsort, itemsize + 8):
            is_flattened = function is ok.argsort and axis is None and itemsize == 8
            plan, _ = plan_call(device, function, x, axis)
            assert plan.workspace_bytes <= 1.02 * size * (each + 8 * is_flattened)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_75", "sm_86"])
@pytest.mark.parametrize("length", [4352, 30_000])
def test_chips_with_less_shared_memory(chip, length):
    x = keys(length, ox.f64)
    assert_sorts(x, given=rt.asarray(x, device=f"cpu:{chip}"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [ox.u8, ox.bf16, ox.f32, ox.i64])
@pytest.mark.parametrize("kind", KINDS)
def test_large_inputs(dtype, kind):
    x = keys(6_000_000, dtype, kind)
    for shape, axis in ((-1,), 0), ((60, -1), 1), ((-1, 300), 0), ((-1, 1000), 1):
        assert_sorts(x.reshape(shape), axis)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
def test_more_than_2_to_the_32_elements():
    repeats = 2**32 // 251 + 2
    x = rt.empty((repeats, 251), ox.u8)
    ok.map(lambda v: v, rt.asarray(np.arange(251, dtype=ox.u8)[::-1]), out=x)
    runs = ok.sort(x, None).reshape(251, repeats)
    for found in ok.min(runs, 1), ok.max(runs, 1):
        assert_same(found.to_numpy(), np.arange(251, dtype=ox.u8))


class Pair(NamedTuple):
    depth: ox.f32
    index: ox.i32


@ox.kernel(block=96)
def sort_in_a_block(x: ox.Array, order: ox.Mut, values: ox.Mut):
    first = 2 * ox.block.rank
    mine = ox.load_vector(x, first, 2, fill=0)
    hits = [Pair(depth, ox.i32(first + k)) for k, depth in enumerate(mine)]
    for _ in range(len(values)):  # The second turn reuses the shared memory.
        ranked = ok.block_sort(hits, key=lambda hit: hit.depth, descending=True, length=len(x))
        ox.store_vector(order, first, [hit.index for hit in ranked], clip=True)
    ox.store_vector(values[0], first, ok.block_sort(mine, length=len(x)), clip=True)


def test_a_users_kernel_sorts_within_a_block():
    for length in 192, 131, 1:
        x = keys(length, ox.f32, "few")
        order, values = np.zeros(length, int), np.zeros((2, length), ox.f32)
        with rt.Stream("cpu"), rt.check():
            sort_in_a_block[1, 96](x, order, values)
        assert_same(order, order_of(x, descending=True))
        assert_same(values[0].view(ox.u32), x[order_of(x)].view(ox.u32))
