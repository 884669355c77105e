"""Every kernel passes the race checker, which misses none of the Hopper matmul's waits."""

import importlib.util
import inspect
import re
import sys

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.matmul import hopper, outboxes, relay, ring
from oxide.kernels.matmul.tilings import Tiling
from oxide.runtime.host import Launchable


@pytest.fixture(autouse=True)
def checked():
    with rt.Stream("cpu"), rt.check():
        yield


def whole_numbers(shape, dtype):
    """Small enough that every sum is exact."""
    return np.random.default_rng(0).integers(-1, 2, shape).astype(dtype)


def run_hopper(module, tiling, dtype=ox.f16, result=ox.f16):
    """A block that does not split takes two tiles, and goes round its ring in each."""
    depth = (tiling.stages(by_tma=result is ox.f16) + 1) * 128 // np.dtype(dtype).itemsize
    a = whole_numbers((tiling.rows * tiling.stacked, depth), dtype)
    b = whole_numbers((2 * tiling.cols, depth), dtype).T
    c = rt.zeros((len(a), b.shape[1]), result)
    launch = module.launch_for(tiling, c, tiling.stacked)
    launch(rt.asarray(a), rt.asarray(b), c, None, tiling, "CF", "tma" if result is ox.f16 else "C")
    np.testing.assert_array_equal(c.to_numpy(), a.astype("f4") @ b.astype("f4"))


PLAIN, STACKED, SPLIT = Tiling(128, 256), Tiling(128, 128, stacked=2), Tiling(64, 64, split=2)


@pytest.mark.parametrize(
    "case", [(PLAIN,), (STACKED,), (SPLIT,), (SPLIT, ox.f8e4m3), (PLAIN, ox.f16, ox.f32)], ids=str
)
def test_the_hopper_matmul_passes(case):
    run_hopper(hopper, *case)


def test_matmul_passes_with_operands_that_are_transposed_ragged_and_copied():
    a, b = whole_numbers((75, 131), ox.bf16).T, whole_numbers((264, 75), ox.bf16).T
    np.testing.assert_array_equal(ok.matmul(a, b), a.astype("f4") @ b.astype("f4"))


def test_the_tiled_matmul_passes():
    a, b = whole_numbers((2, 70, 40), ox.f32), whole_numbers((40, 90), ox.f32)
    np.testing.assert_array_equal(ok.matmul(a, b), a @ b)


def test_a_launch_that_matmul_remembers_is_checked_too(monkeypatch):
    from oxide.runtime.scope import CHECKING

    a, out = rt.asarray(whole_numbers((8, 8), ox.f64)), rt.empty((8, 8))
    token = CHECKING.set(False)
    ok.matmul(a, a, out=out)
    CHECKING.reset(token)
    monkeypatch.setattr(ox.Kernel, "select_checked_image", Launchable.select_checked_image)
    with pytest.raises(rt.LaunchError, match="cannot see into kernel"):
        ok.matmul(a, a, out=out)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_sum_passes(axis):
    x = whole_numbers((300, 333), ox.f32)
    np.testing.assert_array_equal(ok.sum(x, axis), x.sum(axis))


@pytest.mark.gpu
def test_the_library_passes_with_the_geometry_that_it_chooses_for_a_gpu():
    gpu = rt.default_device()
    x, a = whole_numbers(8192 * gpu.sm_count + 5, ox.f32), whole_numbers((256, 256), ox.f16)
    np.testing.assert_array_equal(ok.cumsum(rt.asarray(x, gpu)).to_numpy(), x.cumsum())
    assert ok.sum(rt.asarray(x, gpu)).item() == x.sum()
    np.testing.assert_array_equal(ok.matmul(rt.asarray(a, gpu), a).to_numpy(), a @ a)


# The two waits inside `Pipeline` are removed by standing in for their barriers.
STAND_INS = """
class Open:
    def __init__(self, barriers):
        self.barriers = barriers

    def __len__(self):
        return len(self.barriers)

    def __getitem__(self, stage):
        barrier = self.barriers[stage]
        return Unwaited(barrier._memory, barrier._scope)


class Unwaited(ox.MBarrier):
    def wait(self, parity):
        pass


def unchecked(pipeline, barriers):
    setattr(pipeline, barriers, Open(getattr(pipeline, barriers)))
    return pipeline
"""
PIPELINE = "ox.Pipeline(stages, consumers, group, multicast=self.is_shared)"
WAITS_INSIDE = {"ring.pipeline.produce(": "_free", "ring.pipeline.consume(": "_full"}
SOURCE = [
    line
    for module in (outboxes, ring, relay, hopper)
    for line in inspect.getsource(module).splitlines()
    if not re.match(r"from oxide.kernels.matmul.(outboxes|ring|relay) ", line)
]
ORDERING = (".sync(", ".wait(", *WAITS_INSIDE, "fence_async(", ".commit(")
NEEDED = [number for number, line in enumerate(SOURCE) if any(call in line for call in ORDERING)]


def without(number):
    line = SOURCE[number]
    for call, barriers in WAITS_INSIDE.items():
        if call in line:
            return "\n".join(SOURCE).replace(PIPELINE, f"unchecked({PIPELINE}, {barriers!r})")
    return "\n".join([*SOURCE[:number], line.replace(line.strip(), "pass"), *SOURCE[number + 1 :]])


def case_that_needs(number):
    line = SOURCE[number]
    owner = next(text for text in SOURCE[number::-1] if text.startswith(("class ", "def ")))
    is_in_partials = owner == "class Partials:"
    if owner == "class Relay:":
        return PLAIN, ox.f16, ox.f32
    if owner.startswith("def multiply_fp8"):
        return PLAIN, ox.f8e4m3
    if owner.startswith("def multiply_f64"):
        return PLAIN, ox.f64
    return (SPLIT if is_in_partials else STACKED if "cluster" in line else PLAIN,)


def test_the_mutations_find_the_waits():
    assert len(NEEDED) >= 16


@pytest.mark.parametrize("number", NEEDED, ids=lambda n: f"{n + 1}: {SOURCE[n].strip()[:40]}")
def test_the_hopper_matmul_is_caught_without(number, tmp_path, monkeypatch):
    path = tmp_path / "mutant.py"
    path.write_text(without(number) + STAND_INS)
    spec = importlib.util.spec_from_file_location("mutant", path)
    monkeypatch.setitem(sys.modules, "mutant", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["mutant"])
    with pytest.raises(rt.RaceError, match=r"mutant\.py"):
        run_hopper(sys.modules["mutant"], *case_that_needs(number))
