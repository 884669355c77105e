"""Random kernels give the same bits, or the same exception, with coarsening and without.

`OXIDE_FUZZ_PROGRAMS` sets how many to try, and `OXIDE_FUZZ_SEED` which.
"""

import collections
import math
import os
import random

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from ..frontend import programs as scalar_programs
from ..frontend.test_against_cpython import REFUSALS, TooLong, excuses, load
from .block_programs import BlockProgram
from .both_ways import FAULTS, BothWays
from .programs import BOUNDARY_CONDITIONS, Program

PROGRAMS = int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "32"))
SEED = int(os.environ.get("OXIDE_FUZZ_SEED", "0"))
SHARDS = 4
LAUNCHES = 4
FEATURES = {
    "staged": "staged through",
    "prefetched": "gpu.prefetch",
    "pipelined": "an iteration early",
    "deferred": "tests its exit",
}
"""Transformations to count, each with a text that shows it in the IR."""
CLASSES = tuple(scalar_programs.TYPES.values())


def run_program(seed, folder, kind=Program):
    """Gives how each launch ended, and then what became of each build."""
    program = kind(random.Random(seed))
    path = folder / f"program_{seed.replace(' ', '_')}.py"
    path.write_text(program.source)
    namespace = {
        "__name__": "__main__",
        "ox": ox,
        "math": math,
        "np": np,
        "edges": BOUNDARY_CONDITIONS,
    }
    exec(compile(program.source, path, "exec"), namespace)
    kernel = BothWays(namespace["main"])
    try:
        for geometry, arguments in program.launches(LAUNCHES):
            yield "raised" if type(kernel.agree(geometry, *arguments)) is str else "finished"
    except BaseException as error:
        error.add_note(f"the program is {path}, from the seed {seed!r}")
        raise
    yield from ("coarsened" if build.tile else "left alone" for build in kernel.builds)
    yield from (name for build in kernel.builds for name in FEATURES if FEATURES[name] in build.ir)
    path.unlink()


def run_block_program(seed, folder):
    return run_program(seed, folder, BlockProgram)


def in_each_thread(main, count: ox.Const[int], columns, data: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        given = [cls(column[i]) for cls, column in zip(CLASSES, columns, strict=True)]
        for k, value in enumerate(main(*given, data)[:count]):
            out[i, k] = float(value)


def run_scalar_program(seed, folder):
    """Gives each thread other operands for one of the programs that are compared with CPython."""
    chance = random.Random(seed)
    program = scalar_programs.Program(chance, chance.choice([4, 4, 8, 16]))
    path = folder / f"scalar_{seed.replace(' ', '_')}.py"
    path.write_text(program.source)
    main, kernel, count = load(path)["main"], BothWays(in_each_thread), len(program.variables)
    data = scalar_programs.operands(chance, 0)[-1]
    rows = [scalar_programs.operands(chance, chance.choice([0, 0.2]))[:-1] for _ in range(48)]

    def finishes(row):
        try:
            if excuses(program.source, (*row, data)):
                return False
            with np.errstate(all="ignore"):
                main(*row, data)
        except (*FAULTS, TooLong):
            return False
        return True

    try:
        for some in filter(None, (list(filter(finishes, rows)), rows)):
            columns = tuple(rt.asarray(np.array(column)) for column in zip(*some, strict=True))
            found = kernel.agree(
                len(some), main, count, columns, data, np.zeros((len(some), count))
            )
            yield "raised" if type(found) is str else "finished"
    except BaseException as error:
        if not (isinstance(error, ox.CompileError) and any(t in str(error) for t in REFUSALS)):
            error.add_note(f"the program is {path}, from the seed {seed!r}")
            raise
    yield from ("coarsened" if build.tile else "left alone" for build in kernel.builds)
    path.unlink()


@pytest.mark.timeout(0)
@pytest.mark.parametrize("run", [run_program, run_block_program, run_scalar_program])
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*f64")
def test_random_kernels(run, shard, tmp_path):
    seeds = [f"{SEED} {number}" for number in range(shard, max(PROGRAMS, 8 * SHARDS), SHARDS)]
    seeds = seeds[:: 2 if run is run_block_program else 1]  # The CPU device compiles them slowly.
    outcomes = collections.Counter(end for seed in seeds for end in run(seed, tmp_path))
    print(dict(outcomes))
    assert outcomes["finished"] > outcomes["raised"] / 2
    assert outcomes["coarsened"] > 0
