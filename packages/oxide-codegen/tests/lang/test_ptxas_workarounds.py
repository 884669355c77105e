"""A minimal reproducer for each ptxas workaround.

To see which of them a GPU's driver still needs, run the reproducers without them. Each test that
fails names one:

    OXIDE_TEST_NO_WORKAROUNDS=1 pytest test_ptxas_workarounds.py -k right_answer
"""

import functools
import math
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
from oxide.codegen.ptx import workarounds
from oxide.codegen.ptx.tools import find_tools
from oxide.codegen.ptx.workarounds import WORKAROUNDS

from ..frontend.oracle import agrees, make_runner
from .matrices import filled, operands


class Reproducer(NamedTuple):
    workaround: str
    make: Callable
    """Gives a new kernel, its arguments, and a function that launches it and checks the result."""
    symptom: str | None
    """Matches ptxas's log and the SASS if they show the miscompilation. None: only a GPU can."""
    needs: tuple[str, ...]


REPRODUCERS = []


def reproduces(workaround, symptom=None, needs=()):
    return lambda make: REPRODUCERS.append(Reproducer(workaround, make, symptom, needs))


@reproduces("select_64_bit", symptom=r"\A(?!.*SEL.*SEL)")
def choose_by_the_low_word():
    @ox.kernel(checks=False)
    def choose(a: ox.i64, b: ox.i64, c: ox.i64, out: ox.Mut):
        out[0] = a if ox.i32(a) < ox.i32(b) else b
        out[1] = a if ox.i32(a) == ox.i32(c) else c

    def check():
        choose[1, 1](*arguments)
        assert arguments[-1].tolist() == [7 << 32 | 1] * 2

    arguments = 7 << 32 | 1, 8 << 32 | 2, 9 << 32 | 1, np.zeros(2, np.int64)
    return choose, arguments, check


@reproduces("folded_approximation", symptom=r"\A(?!.*MUFU.EX2.*MUFU.EX2)")
def exponentials_of_constants():
    @ox.kernel(checks=False)
    def exponentials(step: ox.f32, out: ox.Mut):
        zero = ox.index() * 0  # LLVM folds this, but the frontend would fold the whole `exp`.
        for k in ox.unroll(range(1, 9)):
            out[0, k] = math.exp(ox.f32(zero + k) * ox.f32(-0.3))
        out[1, ox.index()] = math.exp(ox.f32(ox.index()) * step)

    def check():
        exponentials[1, 9](*arguments)
        assert_array_equal(*arguments[-1][:, 1:])

    arguments = -0.3, np.zeros((2, 9), np.float32)
    return exponentials, arguments, check


@reproduces("merged_64_bit_value")
def merge_by_the_low_word():
    """It has the pattern, but ptxas is not known to get one this small wrong."""

    @ox.kernel(checks=False)
    def merge(a: ox.i64, b: ox.i64, out: ox.Mut):
        if ox.i32(a) < ox.i32(b):
            out[1], b = 1, a
        out[0] = b

    def check():
        merge[1, 1](*arguments)
        assert arguments[-1].tolist() == [7 << 32 | 1, 1]

    arguments = 7 << 32 | 1, 8 << 32 | 2, np.zeros(2, np.int64)
    return merge, arguments, check


@reproduces("merged_64_bit_value")
def lose_a_high_word():
    """The fuzzer's program. No smaller one is known to go wrong."""
    path, program = Path(__file__).with_name("high_word_program.txt"), {"__name__": "__main__"}
    exec(compile(path.read_text(), path, "exec"), program)
    main, cases = program["main"], program["ARGUMENTS"]
    return make_runner(fma=False), (main, cases[0]), lambda: agrees(main, *cases)


@reproduces("narrowing_store", symptom="F2I")
def store_a_floats_low_bits():
    @ox.kernel(checks=False)
    def low_bits(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        out[i] = ox.u16((x[i] + x[i]).view(ox.u32))

    def check():
        low_bits[1, 32](x, out)
        assert_array_equal(out, (x + x).view(ox.u32).astype(ox.u16))

    x, out = np.random.default_rng(0).normal(size=32).astype(ox.f32), np.zeros(32, ox.u16)
    return low_bits, (x, out), check


# It is unrolled four times, and repeats while the counter is above the bound plus three steps.
@reproduces("countdown_loop", symptom=rf"ISETP\.GT\.U32[^;]*, {3_000_000_009 - 2**32:#x},")
def count_down_through_zero():
    @ox.kernel(checks=False)
    def add_up(starts: ox.Array, out: ox.Disjoint):
        i, total = starts[ox.index()], ox.u32(1)
        while i < 3_000_000_000:
            total, i = total * 3 + i, i - 3
        out[ox.index()] = total

    def check():
        add_up[1, 32](starts, out)
        folds = (functools.reduce(lambda a, b: a * 3 + b, range(n, -1, -3), 1) for n in range(32))
        assert out.tolist() == list(folds)

    starts, out = np.arange(32, dtype=ox.u32), np.zeros(32, ox.u32)
    return add_up, (starts, out), check


def rotate_after_spinning(some_return):
    @ox.kernel(block=160)
    def rotate(flags: ox.Mut, rounds: int, out: ox.Mut):
        cells, rank, block = ox.shared(128, ox.i32), ox.block.rank, ox.block_idx.x
        ox.grid.require_resident()
        if some_return and rank >= 128:
            return
        value = ox.i32(rank)
        for turn in range(1, 9):
            if rank == 0:
                ox.nanosleep(block * 20_000)
                ox.atomic.store(flags, block, turn)
            if rank < 60:
                while ox.atomic.load(flags, rank % ox.grid_dim.x) < turn:
                    pass
            for _ in range(rounds):
                if rank < 128:
                    cells[rank] = value
                ox.block.sync()
                value = cells[(rank + 33) % 128] + 1
                ox.block.sync()
        if rank < 128:
            out[block, rank] = value

    def check():
        rotate.configure(4)(*arguments)
        assert (arguments[-1] == (np.arange(128) + 24 * 33) % 128 + 24).all()

    arguments = np.zeros(4, np.int32), 3, np.zeros((4, 128), np.int32)
    return rotate, arguments, check


@reproduces("divergent_barrier")
def spin_and_then_sync():
    return rotate_after_spinning(some_return=True)


@reproduces("remote_64_bit_atomic", needs=("cluster",))
def contend_in_another_block():
    @ox.kernel(block=32, cluster=2, checks=False)
    def contend(out: ox.Mut):
        cell = ox.shared(1, ox.u64)
        if ox.block.rank == 0:
            cell[0] = 0
        ox.cluster.sync()
        ox.atomic.or_(ox.cluster.remote(cell, 0), 0, ox.u64(1) << ox.u64(ox.cluster.rank))
        ox.cluster.sync()
        if ox.cluster.rank == 0:
            out[0] = cell[0]

    def check():
        contend.configure(2)(out)
        assert out[0] == 2**64 - 1

    out = np.zeros(1, ox.u64)
    return contend, (out,), check


# The wait after the loop's last wgmma lets it run on, into the next iteration's `ldmatrix`.
@reproduces("wgmma_operand_reuse", r"gsb0 ;(?:(?!gsb0).)*DEPBAR\.LE gsb0, 0x1", ("wgmma",))
def reload_a_fragment():
    @ox.kernel(block=128, checks=False)
    def product(a: ox.Array, b: ox.Array, steps: int, out: ox.Mut):
        left, right = filled(a, (64, 64), "C"), filled(b, (64, 64), "C")
        total = ox.Accumulator(64)
        for step in range(steps):
            part = ox.Fragment.left(left, (0, step % 4 * 16), (64, 16), ox.warpgroup)
            total.multiply(part, right.band(step % 4, 16))
            total.wait(pending=1)
        total.wait()
        for row, col, value in total:
            out[row, col] = value

    def check():
        product[1, 128](a, b, 4, out)
        assert_array_equal(out, expected)

    (a, b, expected), out = operands(64, 64, 64, ox.f16), np.zeros((64, 64), ox.f32)
    return product, (a, b, 4, out), check


@reproduces("early_accumulator_read", "wgmma instructions reading accumulator", ("wgmma",))
def round_on_both_sides_of_a_branch():
    """Here ptxas notices its own early read, and serialises the wgmmas. In a whole GEMM it has
    not, and the result lacked the last step."""

    @ox.kernel(block=128, checks=False)
    def product(a: ox.Array, b: ox.Array, steps: int, out: ox.Mut):
        left, right = filled(a, (64, 64), "C"), filled(b, (64, 16), "C")
        total = ox.Accumulator(16)
        total.multiply(left, right, accumulate=False)
        for _ in range(steps):
            total.multiply(left, right)
            total.wait(pending=1)
        top = int(ox.u32(ox.block_idx.x) // ox.u32(steps)) * 64
        total.wait()
        values = [(top + row, col, ox.f16(value)) for row, col, value in total]
        if top + 64 <= len(out):
            for row, col, value in ox.unroll(values):
                out[row, col] = value
        else:
            for row, col, value in ox.unroll(values):
                if row < out.shape[0] and col < out.shape[1]:
                    out[row, col] = value

    def check():
        product[1, 128](a, b, 2, out)
        assert_array_equal(out, (3 * expected).astype(ox.f16))

    (a, b, expected), out = operands(64, 64, 16, ox.f16), np.zeros((64, 16), ox.f16, order="F")
    return product, (a, b, 2, out), check


def each(reproducers, on_device=False):
    cases = [
        pytest.param(r, id=r.workaround, marks=[pytest.mark.needs(*r.needs)] * on_device)
        for r in reproducers
    ]
    return pytest.mark.parametrize("reproducer", cases)


@pytest.fixture
def disable(monkeypatch):
    """Turns a workaround off, and the disk cache too, whose keys know nothing of that."""

    def turn_off(name):
        monkeypatch.setenv("OXIDE_CACHE_SIZE", "0")
        monkeypatch.setattr(
            WORKAROUNDS[name], "apply", lambda code: code if isinstance(code, str) else set()
        )

    return turn_off


def ptx_of(reproducer):
    kernel, arguments, _ = reproducer.make()
    return kernel.compile(*arguments, target="sm_90a").ptx


def test_every_workaround_has_a_reproducer():
    assert {reproducer.workaround for reproducer in REPRODUCERS} == WORKAROUNDS.keys()


@each(REPRODUCERS)
def test_the_workaround_still_matches_the_generated_code(reproducer, disable):
    patched = ptx_of(reproducer)
    disable(reproducer.workaround)
    assert ptx_of(reproducer) != patched


@each(REPRODUCERS, on_device=True)
def test_the_reproducer_gives_the_right_answer(reproducer, disable):
    if os.environ.get("OXIDE_TEST_NO_WORKAROUNDS"):
        disable(reproducer.workaround)
    _, _, check = reproducer.make()
    check()


@each([reproducer for reproducer in REPRODUCERS if reproducer.symptom])
def test_the_sass_is_wrong_only_without_the_workaround(reproducer, disable, tmp_path):
    assemblers, disassemblers = find_tools("ptxas"), find_tools("nvdisasm")
    if not assemblers or not disassemblers:
        pytest.skip("needs ptxas and nvdisasm, from NVIDIA's wheels or on PATH")

    def output(*command):
        done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
        return done.stderr + done.stdout

    def is_wrong(ptxas, ptx):
        (tmp_path / "kernel.ptx").write_text(ptx, encoding="utf-8")
        log = output(ptxas, "-arch=sm_90a", "-o", "kernel.cubin", "kernel.ptx")
        sass = output(disassemblers[-1], "-c", "kernel.cubin")
        return bool(re.search(reproducer.symptom, log + sass, re.S))

    patched = ptx_of(reproducer)
    disable(reproducer.workaround)
    unpatched = ptx_of(reproducer)
    for ptxas in assemblers:
        version = re.search(r"release (\d+\.\d+)", output(ptxas, "--version"))[1]
        assert not is_wrong(ptxas, patched), version
        if version in WORKAROUNDS[reproducer.workaround].seen_in:
            assert is_wrong(ptxas, unpatched), version


@pytest.mark.parametrize("some_return", [False, True])
def test_exactly_the_barriers_that_are_not_aligned_reconverge_first(some_return):
    kernel, arguments, check = rotate_after_spinning(some_return)
    ptx = kernel.compile(*arguments, target="sm_90a").ptx
    assert ptx.count("barrier.sync") == ptx.count("bar.warp.sync 0xffffffff; barrier.sync")
    assert ("barrier.sync" in ptx) == some_return
    check()


@pytest.mark.parametrize("dtype", [ox.i32, ox.i64])
def test_a_loop_that_counts_down_out_of_a_range(dtype):
    def fold(i):
        total = 1
        while 0 <= i < 100:
            total = (total * 3 + int(i)) & 0xFFFF
            i -= 3
        return total

    @ox.kernel
    def fold_each(starts: ox.Array, out: ox.Disjoint):
        out[ox.index()] = fold(starts[ox.index()])

    starts, out = np.arange(-8, 120, dtype=dtype), np.zeros(128, np.int64)
    assert '"nounroll"' in fold_each.compile(starts, out, target="sm_90a").ptx
    fold_each[1, 128](starts, out)
    assert out.tolist() == list(map(fold, starts))


def test_only_the_stored_value_is_masked():
    store = "\tst.global.L2::cache_hint.b16 [%rd1], %r_2, %rd3;\n"
    assert "[%rd1], %low0, %rd3;" in workarounds.rewrite(store)
