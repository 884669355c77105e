"""A kernel raises exactly when CPython would, having written the same, with the passes on and off,
and coarsened.

`OXIDE_FUZZ_PROGRAMS` sets how many programs to try, and `OXIDE_FUZZ_SEED` which.
"""

import collections
import hashlib
import os
import random

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir

from .indexing_programs import Int, Overflow, Program

PROGRAMS = int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "48"))
SEED = int(os.environ.get("OXIDE_FUZZ_SEED", "0"))
SHARDS = 16
LAUNCHES = 12
EXTREMES = [2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32 + 1, 2**62, -(2**63), 2**63 - 1]


def arguments(chance):
    """Mostly of one length, so that many launches pass their checks, and some only just fail."""
    usual = chance.randint(2, 9)

    def length():
        return chance.choice([usual] * 8 + [usual + 1, usual - 1, 0, 40, 40, 40])

    def scalar():
        return chance.choice(EXTREMES) if chance.random() < 0.1 else chance.randint(-1, usual)

    def array(*shape, low=0):
        """Part of a larger one, so that the strides, and so the signature, stay the same."""
        values = np.random.default_rng(chance.getrandbits(32)).integers(low, usual, (40, 40), "i4")
        return values[0, : shape[0]] if len(shape) == 1 else values[: shape[0], : shape[1]]

    arrays = array(length()), array(length()), array(length(), low=-1), array(length(), length())
    return *arrays, max(length(), 2), scalar(), scalar()


def on_host(main, given, thread):
    *arrays, width, m, n = given
    out = np.zeros((4, width), np.int32)
    try:
        main(*arrays, out, Int(m), Int(n), Int(thread))
    except (IndexError, ZeroDivisionError, AssertionError) as error:
        return type(error), out
    return None, out


def on_device(kernel, given, thread):
    """All of a small block runs, so that the thread's index is a position. One thread works."""
    *arrays, width, m, n = given
    out = rt.zeros((4, 40), np.int32)[:, :width]
    try:
        kernel[1, 4](*arrays, out, m, n, thread)
        rt.synchronize()
    except (IndexError, ZeroDivisionError, AssertionError) as error:
        return type(error), out.to_numpy()
    return None, out.to_numpy()


def launcher(main, coarsen):
    def run(x: ox.Array, y: ox.Array, at: ox.Array, grid: ox.Array, out, m, n, chosen):
        if ox.index() == chosen:
            main(x, y, at, grid, out, m, n, ox.index())

    return ox.kernel(run, coarsen=coarsen)


@pytest.mark.timeout(0)
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.slow
def test_random_programs(shard, tmp_path, monkeypatch):
    outcomes = collections.Counter()

    @hypothesis.seed(SEED * SHARDS + shard)
    @hypothesis.settings(
        max_examples=-(-PROGRAMS // SHARDS), database=None, phases=[hypothesis.Phase.generate]
    )
    @hypothesis.given(strategies.integers())
    def check(seed):
        chance = random.Random(f"{SEED} {shard} {seed}")
        source = Program(chance).source
        path = tmp_path / f"program_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
        path.write_text(source)
        hypothesis.note(f"the program is {path}")
        host, device = {"Int": Int}, {"Int": int, "__name__": "__main__"}
        for namespace in (host, device):
            exec(compile(source, path, "exec"), namespace)
        launches = [(arguments(chance), chance.randrange(4)) for _ in range(LAUNCHES)]
        default, required = ir.passes.DEFAULT_PASSES, ir.passes.REQUIRED_PASSES
        for passes, coarsen in (default, None), (default, True), (required, False):
            with monkeypatch.context() as patch:
                patch.setattr(ir.passes, "DEFAULT_PASSES", passes)
                kernel = launcher(device["main"], coarsen)
                for given, thread in launches:
                    try:
                        error, written = on_host(host["main"], given, thread)
                    except Overflow:
                        continue
                    outcomes[error] += 1
                    found = on_device(kernel, given, thread)
                    assert (found[0], found[1].tolist()) == (error, written.tolist()), given

    check()
    assert outcomes[None] > 0
    assert outcomes[IndexError] > 0
