"""Every kernel passes the race checker, which misses none of the sm90 GEMM's waits."""

import importlib
import inspect
import re
import sys
from functools import partial

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.gemm import epilogues, pipeline, sm90, sm90_mainloops, split_k, staged_epilogue
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.loaders import tma
from oxide.kernels.gemm.schedulers import PersistentScheduler
from oxide.runtime.host import Launchable

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def checked():
    with rt.Stream("cpu"), rt.check():
        yield


def whole_numbers(shape, dtype):
    """Small enough that every sum is exact."""
    return np.random.default_rng(0).integers(-1, 2, shape).astype(dtype)


MODULES = {
    module.__name__.rpartition(".")[2]: module
    for module in (epilogues, staged_epilogue, tma, pipeline, sm90, sm90_mainloops, split_k)
}


def run_sm90(modules, config, dtype=ox.f16, result=ox.f16):
    """Without split-K a CTA takes two tiles, and goes round its pipeline in each."""
    stores = "TmaStore" if result is ox.f16 else "Direct" if result is ox.f64 else "Staged"
    home = modules["staged_epilogue" if stores == "Staged" else "epilogues"]
    epilogue = getattr(home, f"{stores}Epilogue")
    k = (config.stages(epilogue.shared_bytes(config)) + 1) * 128 // np.dtype(dtype).itemsize
    a = whole_numbers((config.cluster_tile[0], k), dtype)
    b = whole_numbers((2 * config.cluster_tile[1], k), dtype).T
    c = rt.zeros((len(a), b.shape[1]), result)
    grid, scheduler = config.cluster_size, PersistentScheduler
    if config.split_k > 1:
        grid = 2 * config.cluster_size
        scheduler = partial(modules["split_k"].ClusterSplitKScheduler, np.dtype(ox.f32))
    loader = partial(modules["tma"].ClippedTmaLoader, "CF")
    launch = modules["sm90"].kernel_for(config).configure(grid)
    launch(rt.asarray(a), rt.asarray(b), c, config, loader, scheduler, epilogue)
    np.testing.assert_array_equal(c.to_numpy(), a.astype("f4") @ b.astype("f4"))


PLAIN = GemmConfig(128, 256)
MULTICAST, SPLIT_K = GemmConfig(128, 128, multicast=2), GemmConfig(64, 64, split_k=2)
BOTH_MULTICAST = GemmConfig(64, 80, multicast=2, multicast_a=2)
WIDE_SPLIT_K = GemmConfig(128, 64, split_k=3)
FP8, F64, STAGED = (
    (SPLIT_K, ox.f8e4m3),
    (GemmConfig(128, 64), ox.f64, ox.f64),
    (PLAIN, ox.f16, ox.f32),
)


@pytest.mark.parametrize(
    "case", [(PLAIN,), (MULTICAST,), (BOTH_MULTICAST,), (WIDE_SPLIT_K,), FP8, F64, STAGED], ids=str
)
def test_the_sm90_gemm_passes(case):
    run_sm90(MODULES, *case)


def test_matmul_passes_with_operands_that_are_transposed_ragged_and_copied():
    a, b = whole_numbers((75, 131), ox.bf16).T, whole_numbers((264, 75), ox.bf16).T
    np.testing.assert_array_equal(ok.matmul(a, b), a.astype("f4") @ b.astype("f4"))


def test_the_simt_gemm_passes():
    a, b = whole_numbers((2, 70, 40), ox.f32), whole_numbers((40, 90), ox.f32)
    np.testing.assert_array_equal(ok.matmul(a, b), a @ b)


def test_a_launch_that_matmul_remembers_is_checked_too(monkeypatch):
    from oxide.runtime.scope import LAUNCH_MODE

    a, out = rt.asarray(whole_numbers((8, 8), ox.f64)), rt.empty((8, 8))
    token = LAUNCH_MODE.set(None)
    ok.matmul(a, a, out=out)
    LAUNCH_MODE.reset(token)
    monkeypatch.setattr(ox.Kernel, "select_checked_image", Launchable.select_checked_image)
    monkeypatch.setattr(ox.Kernel, "_select_checked", Launchable._select_checked)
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
"""
WAITS_INSIDE = {"pipeline.produce(": "_free", "pipeline.consume(": "_full"}
ORDERING = (".sync(", ".wait(", *WAITS_INSIDE, "fence_async(", ".commit(", ".drain(")
SOURCES = {name: inspect.getsource(module).splitlines() for name, module in MODULES.items()}
CASES = {
    "StagedEpilogue": STAGED,
    "Fp8Mainloop": (PLAIN, ox.f8e4m3),
    "F64Mainloop": F64,
    "ClusterSplitKScheduler": (WIDE_SPLIT_K,),
    "gemm_sm90": (MULTICAST,),
}
OF_THE_SM80_KERNEL = ("InPlaceTmaStoreEpilogue",)


def owner(name, number):
    """The class or function that a line is in."""
    found = (re.match(r"(?:class|def) (\w+)", line) for line in SOURCES[name][number::-1])
    return next(filter(None, found))[1]


NEEDED = {
    f"{name}:{number + 1} {line.strip()[:40]}": (name, number)
    for name, lines in SOURCES.items()
    for number, line in enumerate(lines)
    if any(call in line for call in ORDERING) and owner(name, number) not in OF_THE_SM80_KERNEL
}


def without(name, number):
    """The source of each module, with the wait on that line taken out."""
    sources, line = {each: list(lines) for each, lines in SOURCES.items()}, SOURCES[name][number]
    barriers = next((barriers for call, barriers in WAITS_INSIDE.items() if call in line), None)
    if barriers is None:
        sources[name][number] = line.replace(line.strip(), "pass")
    else:
        at = next(n for n, text in enumerate(sources["sm90"]) if "= make_scheduler(" in text)
        sources["sm90"].insert(at, f"    unchecked(pipeline, {barriers!r})")
        sources["sm90"].append(STAND_INS)
    imports = rf"oxide\.kernels\.gemm\.(?:loaders\.)?({'|'.join(MODULES)})\b"
    return {each: re.sub(imports, r"mutant_\1", "\n".join(text)) for each, text in sources.items()}


def test_the_mutations_find_the_waits():
    assert len(NEEDED) >= 16


@pytest.mark.parametrize(("name", "number"), NEEDED.values(), ids=NEEDED)
def test_the_sm90_gemm_is_caught_without(name, number, tmp_path, monkeypatch):
    for each, source in without(name, number).items():
        (tmp_path / f"mutant_{each}.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        mutants = {each: importlib.import_module(f"mutant_{each}") for each in MODULES}
        with pytest.raises(rt.RaceError, match=r"mutant_\w+\.py"):
            run_sm90(mutants, *CASES.get(owner(name, number), (PLAIN,)))
    finally:
        for each in MODULES:
            sys.modules.pop(f"mutant_{each}", None)
