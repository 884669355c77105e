"""Random programs give what CPython gives.

`OXIDE_FUZZ_PROGRAMS` sets how many to try, and `OXIDE_FUZZ_SEED` which.
"""

import hashlib
import os
import random
import warnings

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from .oracle import agrees
from .programs import Program, operands

PROGRAMS = int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "48"))
SEED = int(os.environ.get("OXIDE_FUZZ_SEED", "0"))
SHARDS = 16
INPUTS = 6


def overflows(function, arguments):
    with np.errstate(all="ignore", over="warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments)
    return any("overflow encountered in scalar" in str(warning.message) for warning in caught)


def run_program(seed, size, folder, note=print):
    source_of_chance = random.Random(seed)
    source = Program(source_of_chance, size).source
    path = folder / f"program_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    path.write_text(source)
    note(f"the program is {path}")
    namespace = {"__name__": "__main__"}
    exec(compile(source, path, "exec"), namespace)
    for arguments in [operands(source_of_chance) for _ in range(INPUTS)]:
        try:
            agrees(namespace["main"], arguments)
        except OverflowError as error:
            # Where NumPy only warns, a kernel raises if the number goes on to index an array.
            if "index was computed" not in str(error) or not overflows(
                namespace["main"], arguments
            ):
                raise
    return path.name


def test_the_program_in_which_ptxas_loses_a_high_word(tmp_path):
    """No smaller one is known. If the generator changes, keep this program as a file."""
    assert run_program("7 4 55 55", 55, tmp_path) == "program_996762b497af9544.py"


@pytest.mark.timeout(0)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_programs(shard, tmp_path):
    @hypothesis.seed(SEED * SHARDS + shard)
    @hypothesis.settings(
        max_examples=-(-PROGRAMS // SHARDS), database=None, phases=[hypothesis.Phase.generate]
    )
    @hypothesis.given(strategies.integers(), strategies.integers(30, 150))
    def check(seed, size):
        # Hypothesis favours a few small numbers, which would give each shard the same programs.
        run_program(f"{SEED} {shard} {seed} {size}", size, tmp_path, hypothesis.note)

    check()
