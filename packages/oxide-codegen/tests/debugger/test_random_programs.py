"""The fuzzers' programs end in the interpreter as they do compiled.

`OXIDE_FUZZ_PROGRAMS` sets how many to try, and `OXIDE_FUZZ_SEED` which.
"""

import collections
import contextlib
import copy
import os
import random

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from ..frontend import array_programs, programs
from ..frontend.oracle import in_kernel, make_runner
from ..frontend.test_against_cpython import SEED, SHARES_OF_EXTREMES, TooLong, excuses, load
from ..frontend.test_against_numpy import THREADS, is_exact, kernel_of

PROGRAMS = int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "12"))

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


def both_ways(run):
    """What `run` gives or raises, compiled and then interpreted."""
    for mode in (contextlib.nullcontext, rt.debug):
        try:
            with mode():
                yield run()
        except Exception as error:
            yield error


def main_of(source, seed, folder):
    (path := folder / f"program_{seed.replace(' ', '_')}.py").write_text(source)
    return load(path)["main"], f"the program is {path}, from the seed {seed!r}"


def run_scalar_program(seed, folder, runner):
    chance = random.Random(seed)
    source = programs.Program(chance, chance.choice([4, 8, 16, 32])).source
    main, note = main_of(source, seed, folder)
    for share in SHARES_OF_EXTREMES:
        arguments = programs.operands(chance, share)
        try:
            allowed = excuses(source, arguments)
        except TooLong:
            continue
        compiled, interpreted = both_ways(lambda a=arguments: in_kernel(main, *a, runner=runner))
        if isinstance(compiled, OverflowError) and any(text in str(compiled) for text in allowed):
            # With Python's value, the thread may go on to another fault.
            assert isinstance(interpreted, Exception), f"{note}, with {arguments}"
            yield "overflowed"
        elif isinstance(compiled, Exception):
            assert type(interpreted) is type(compiled), f"{note}, with {arguments}"
            yield "raised"
        else:
            assert interpreted == compiled, f"{note}, with {arguments}"
            yield "agreed"


def run_array_program(seed, folder):
    chance = random.Random(seed)
    program = array_programs.ArrayProgram(chance, chance.choice([2, 4, 8]))
    main, note = main_of(program.source, seed, folder)
    launch = kernel_of(main, chance.choice(["mut", "disjoint"])).over(THREADS)
    given = array_programs.operands(chance, program.dtype, THREADS)

    def run():
        launch(*(arrays := copy.deepcopy(given)))
        return arrays

    compiled, interpreted = both_ways(run)
    if isinstance(compiled, Exception) or isinstance(interpreted, Exception):
        assert type(interpreted) is type(compiled), f"{interpreted!r}; {note}"
        return "refused" if isinstance(compiled, ox.CompileError) else "raised"
    if not is_exact(compiled):
        return "inexact"
    for actual, expected in zip(interpreted, compiled, strict=True):
        np.testing.assert_array_equal(actual, expected, err_msg=note)
    return "agreed"


def test_programs_on_numbers(tmp_path):
    runner, seeds = make_runner(fma=False), [f"{SEED} {number}" for number in range(PROGRAMS)]
    ends = collections.Counter(
        end for seed in seeds for end in run_scalar_program(seed, tmp_path, runner)
    )
    print(dict(ends))
    assert ends["agreed"] > ends.total() / 3


def test_programs_on_small_arrays(tmp_path):
    ends = collections.Counter(run_array_program(f"{SEED} {n}", tmp_path) for n in range(PROGRAMS))
    print(dict(ends))
    assert ends["agreed"] > ends.total() / 3
