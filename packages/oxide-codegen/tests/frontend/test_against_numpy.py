"""Random programs on small arrays leave in their arguments what NumPy leaves, or raise as it does.

A kernel may refuse only a write that an alias could see or that a permission forbids, and what
NumPy would raise for on some path. `OXIDE_FUZZ_PROGRAMS` and `OXIDE_FUZZ_SEED` apply here too.
"""

import collections
import contextlib
import copy
import hashlib
import os
import random
import warnings

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .array_programs import ArrayProgram, operands
from .test_against_cpython import SEED, load

PROGRAMS = int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "48"))
SHARDS = 4
SIZES = [2, 3, 4, 6, 8, 12, 16]
RUNS, THREADS = 3, 5
WAYS = ["mut", "overlapping", "disjoint", "coarsened", "checked"]
REFUSALS = {
    "may be the same object as another": "refused an alias",
    "may be a view of an argument": "refused an alias",
    "is read-only": "refused a write",
    "cannot cast a result": "refused a dtype",
    "is not defined for": "refused a dtype",
    "in place of": "refused a dtype",
    "this dtype would depend on the path": "refused a dtype",
    "cannot store c": "refused a dtype",
}


def kernel_of(main, way):
    written = ox.Disjoint if way in ("disjoint", "coarsened") else ox.Mut

    @ox.kernel(fma=False, coarsen=way == "coarsened")
    def run(a: ox.Array, b: written, m: written, out: written, k: ox.Array):
        i = ox.index()
        if i < len(k):
            main(a[i], b[i], m[i], out[i], (int(k[i, 0]), int(k[i, 1]), int(k[i, 2]), int(k[i, 3])))

    return run


def is_exact(arrays):
    """Whether no float has grown so large that the order of a sum could show."""
    return all(array.dtype.kind in "iu" or np.all(abs(array) < 2**12) for array in arrays)


def run_program(seed, folder):
    """Gives how each run ended, where that is allowed."""
    chance = random.Random(seed)
    program = ArrayProgram(chance, chance.choice(SIZES))
    path = folder / f"program_{hashlib.sha256(program.source.encode()).hexdigest()[:16]}.py"
    path.write_text(program.source)
    way, main = chance.choice(WAYS), load(path)["main"]
    kernel = kernel_of(main, way)
    for _ in range(RUNS):
        given = operands(chance, program.dtype, THREADS)
        given = (given[1], *given[1:]) if way == "overlapping" else given
        expected, raised = copy.deepcopy(given), None
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                for *arrays, k in zip(*expected, strict=True):
                    main(*arrays, k.tolist())
        except (TypeError, OverflowError) as error:
            raised = error
        try:
            with rt.check() if way == "checked" else contextlib.nullcontext():
                kernel.over(THREADS)(*given)
        except Exception as error:
            found = [end for text, end in REFUSALS.items() if text in str(error)]
            if found and isinstance(error, ox.CompileError):
                yield found[0]
                break
            if raised is None or not isinstance(raised, type(error)):
                error.add_note(f"the program is {path}, from the seed {seed!r}")
                raise
            yield "raised"
            continue
        note = f"the program is {path}, from the seed {seed!r}, run as {way}"
        assert raised is None, f"NumPy raises {raised!r}; {note}"
        if not is_exact(expected[:-1]):
            yield "inexact"
            continue
        for actual, wanted in zip(given[:-1], expected[:-1], strict=True):
            np.testing.assert_array_equal(actual, wanted, err_msg=note)
        yield "agreed"
    path.unlink()


@pytest.mark.timeout(0)
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.slow
def test_random_programs(shard, tmp_path):
    seeds = [f"{SEED} {number}" for number in range(shard, max(PROGRAMS, 8 * SHARDS), SHARDS)]
    outcomes = collections.Counter(end for seed in seeds for end in run_program(seed, tmp_path))
    print(dict(outcomes))
    assert outcomes["agreed"] > outcomes.total() / 2
