"""Cache hints and prefetching."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.frontend.primitives import address
from oxide.lang.memory import _requests

pytestmark = pytest.mark.usefixtures("assembled")

POLICY = ".L2::cache_hint"
INSTRUCTIONS = {
    "streaming": ("ld.global.cs.nc", "st.global.cs"),
    "last_use": ("ld.global.lu", "st.global.cs"),
    "bypass_l1": ("ld.global.cg.nc", "st.global.cg"),
    "no_allocate": ("ld.global.nc.L1::no_allocate", "st.global.L1::no_allocate"),
    "evict_first": (f"ld.global.nc.L1::evict_first{POLICY}", f"st.global.L1::evict_first{POLICY}"),
    "evict_last": (f"ld.global.nc.L1::evict_last{POLICY}", f"st.global.L1::evict_last{POLICY}"),
}


@ox.kernel
def copy(x: ox.Array, out: ox.Disjoint, hint, count: ox.Const[int]):
    i, source = ox.index(), ox.cache_hint(x, hint)
    values = ox.load_vector(source, count * i, count, fill=0)
    ox.store_vector(ox.cache_hint(out, hint).chunk(i, count), 0, values, clip=True)


@pytest.mark.parametrize("hint", INSTRUCTIONS)
def test_a_hint_reaches_every_access_and_changes_no_result(hint):
    x, out = np.arange(101, dtype=np.float32), np.zeros(101, np.float32)
    copy[1, 32](x, out, hint, 4)
    assert_array_equal(out, x)
    ptx = copy.compile(x, out, hint, 4, target="sm_90a").ptx
    found = set(re.findall(r"(?:ld|st)\.global\S*\.b32", ptx))
    assert found == {head + shape for head in INSTRUCTIONS[hint] for shape in (".b32", ".v4.b32")}


@pytest.mark.parametrize(
    ("dtype", "count"),
    [(np.bool_, 2), (ox.i8, 16), (ox.f8e4m3, 4), (ox.bf16, 4), (ox.u64, 4), (ox.c128, 1)],
)
def test_every_width_takes_a_hint(dtype, count):
    x = (np.arange(31) * 5 % 7 - 3).astype(dtype)
    out = np.zeros_like(x)
    copy[1, 32](x, out, "evict_first", count)
    assert_array_equal(out, x)


def test_the_policy_is_made_once_and_reaches_each_access_unchanged():
    ptx = copy.compile(ox.spec(ox.i8), ox.spec(ox.i8), "evict_last", 2, target="sm_80").ptx
    (policy,) = re.findall(r"createpolicy\.fractional\.L2::evict_last\.b64 (%\w+)", ptx)
    assert set(re.findall(r"L2::cache_hint.*, (\S+);", ptx)) == {policy}


def test_a_misaligned_field_and_shared_memory_go_without():
    @ox.kernel
    def through(x: ox.Array, out: ox.Disjoint):
        i, buffer = ox.index(), ox.cache_hint(ox.shared(32, ox.f32), "streaming")
        buffer[i] = ox.cache_hint(x, "streaming")[i]["value"]
        out[i] = buffer[i]

    x, out = np.zeros(32, [("tag", "u1"), ("value", "f4")]), np.zeros(32, np.float32)
    x["value"] = np.arange(32)
    through[1, 32](x, out)
    assert_array_equal(out, np.arange(32))
    assert ".cs" not in through.compile(x, out, target="sm_90a").ptx


@ox.kernel
def bump(x: ox.Mut, at: int):
    ox.cache_hint(x, "bypass_l1")[at] += 1


def test_hinted_accesses_are_checked_like_any_other():
    x = np.zeros(4, np.int32)
    bump[1, 1](x, -1)
    assert_array_equal(x, [0, 0, 0, 1])
    with pytest.raises(IndexError):
        bump[1, 1](x, 4)
    with rt.check(), pytest.raises(rt.RaceError, match=r"x\[2\]"):
        bump[1, 2](x, 2)


def test_an_array_that_may_change_is_read_coherently():
    assert "ld.global.cg.b32" in bump.compile(ox.spec(ox.i32), 0, target="sm_90a").ptx


@ox.kernel
def fetch(x: ox.Disjoint, row: int, start: int, count: int, level):
    ox.prefetch(x, (row, start), count, level)
    ox.prefetch(x, (row, start), level=level)
    x[ox.index(), 0] = 1


@pytest.mark.parametrize("level", ["L1", "L2"])
def test_a_prefetch_never_faults_or_races(level):
    x = np.zeros((32, 1000), np.float32)
    for numbers in [(0, 0, 1000), (31, 999, 2**62), (32, 0, 9), (-1, -5, 9), (0, -(2**63), -1)]:
        fetch[1, 32](x, *numbers, level)
    with rt.check():
        fetch[1, 32](x, 3, 0, 1000, level)
    assert x.sum() == 32
    for target in ("sm_80", "sm_90a"):
        ptx = fetch.compile(x, 0, 0, 0, level, target=target).ptx
        assert f"prefetch.global.{level}" in ptx
        assert ("cp.async.bulk.prefetch" in ptx) == ((target, level) == ("sm_90a", "L2"))


@ox.kernel
def list_requests(x: ox.Array, row: int, start: int, count: int, has_bulk: bool, out: ox.Mut):
    out[0], listed = (address(x), 0), 1
    for offset, nbytes in _requests(x, (row, start), count, has_bulk):
        out[listed] = address(x) + offset, sum(nbytes)
        listed += 1


@pytest.mark.parametrize("has_bulk", [False, True])
@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[:, 3:-2], np.s_[::-1, ::-70]], ids=str)
def test_just_the_lines_of_the_elements_that_exist_are_fetched(part, has_bulk):
    x = rt.zeros((3, 10_001), ox.f32)[part]
    runs = [(0, 1), (31, 2), (5, 300), (-7, 9), (-7, 7), (9000, 5000), (0, 0), (3, -1)]
    runs += [(0, 2**63 - 1), (2**63 - 1, 2**63 - 1), (-(2**63), -(2**63)), (-(2**62), 2**62 + 4)]
    for row, (start, count) in [(row, run) for row in (-1, 0, 2, 3) for run in runs]:
        out = np.zeros((400, 2), np.int64)
        list_requests[1, 1](x, row, start, count, has_bulk, out)
        (base, _), *requests = out[out[:, 0] != 0].tolist()
        exist = range(max(start, 0), min(start + count, x.shape[1])) if 0 <= row < 3 else ()
        wanted = {(base + row * x.strides[0] + at * x.strides[1]) // 128 for at in exist}
        lines = {at // 128 for first, n in requests for at in range(first, first + max(n, 1), 16)}
        assert lines == wanted
        assert all((first | n) % 16 == 0 for first, n in requests if n)


def hinted(x, hint="streaming"):
    return ox.cache_hint(x, hint)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, out: hinted(x, "fast"), "streaming, last_use"),
        (lambda x, out: hinted(x[0]), "expected an array"),
        (lambda x, out: hinted(x).fill(0), "read-only"),
        (lambda x, out: hinted(out)[0], "Disjoint"),
        (lambda x, out: (out[ox.index()], hinted(out).chunk(ox.index(), 2)), "another way"),
        (lambda x, out: ox.prefetch(x, 0, level="L3"), "L1"),
        (lambda x, out: ox.prefetch(x, (0, 0)), "each of its axes"),
        (lambda x, out: ox.prefetch(x, 0.5), "integer"),
        (lambda x, out: ox.prefetch(ox.shared(4, ox.f32), 0), "an argument"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(x: ox.Array, out: ox.Disjoint):
        misuse(x, out)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32), ox.spec(ox.f32), target="cpu")


def test_hints_and_packed_arithmetic_leave_a_loop_its_unchecked_copy():
    @ox.kernel
    def total(x: ox.Array, n: int, out: ox.Mut):
        sums = ox.f16x2(0)
        for k in range(ox.index(), n):
            ox.prefetch(x, k + 64)
            sums += ox.f16x2(bits=ox.cache_hint(x, "streaming")[k])
        out[0] = sums.bits

    assert "fallback=True" in total.compile(ox.spec(ox.u32), 0, ox.spec(ox.u32), target="sm_80").ir
