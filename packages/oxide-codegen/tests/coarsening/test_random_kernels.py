"""Random kernels give the same bits, or the same exception, with coarsening and without.

`OXIDE_FUZZ_PROGRAMS` sets how many to try, and `OXIDE_FUZZ_SEED` which.
"""

import collections
import math
import os
import random

import pytest

import oxide.lang as ox

from .both_ways import BothWays
from .programs import Program

PROGRAMS = int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "32"))
SEED = int(os.environ.get("OXIDE_FUZZ_SEED", "0"))
SHARDS = 4
LAUNCHES = 4


def run_program(seed, folder):
    """Gives how each launch ended, and then what became of each build."""
    program = Program(random.Random(seed))
    path = folder / f"program_{seed.replace(' ', '_')}.py"
    path.write_text(program.source)
    namespace = {"__name__": "__main__", "ox": ox, "math": math}
    exec(compile(program.source, path, "exec"), namespace)
    kernel = BothWays(namespace["main"])
    try:
        for geometry, arguments in program.launches(LAUNCHES):
            yield "raised" if type(kernel.agree(geometry, *arguments)) is str else "finished"
    except BaseException as error:
        error.add_note(f"the program is {path}, from the seed {seed!r}")
        raise
    yield from ("coarsened" if build.tile else "left alone" for build in kernel.builds)
    path.unlink()


@pytest.mark.timeout(0)
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*f64")
def test_random_kernels(shard, tmp_path):
    seeds = [f"{SEED} {number}" for number in range(shard, max(PROGRAMS, 8 * SHARDS), SHARDS)]
    outcomes = collections.Counter(end for seed in seeds for end in run_program(seed, tmp_path))
    print(dict(outcomes))
    assert outcomes["finished"] > outcomes["raised"] / 2 > 0
    assert outcomes["coarsened"] > outcomes["left alone"] / 2
