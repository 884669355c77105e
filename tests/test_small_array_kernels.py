"""The kernels of the benchmark `small_arrays`: NumPy's vectors cost nothing over scalars."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.cli.inspect.machine_code import find_assemblers, from_ptxas

from .benchmarks import small_array_kernels as kernels

SHAPES = {
    "nbody": ((2**16, 3), (2**16,), (2**16, 3)),
    "rays": ((2**20, 3), (2**20, 3), (256, 4), (2**20, 3)),
    "solve": ((2**22, 3, 3), (2**22, 3), (2**22, 3)),
}


def build(name, suffix="", target="sm_90a"):
    arrays = [rt.placeholder(shape, ox.f32) for shape in SHAPES[name]]
    return getattr(kernels, name + suffix).compile(*arrays, target=target)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_vectors_are_coarsened_as_scalars_are(name):
    vectors, scalars = build(name), build(name, "_in_scalars")
    assert vectors.tile == scalars.tile is not None
    # So their loops are unrolled alike.
    for instruction in ("rsqrt.", "sqrt.rn."):
        assert vectors.ptx.count(instruction) == scalars.ptx.count(instruction)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_90a"])
@pytest.mark.parametrize("name", SHAPES)
def test_vectors_use_no_local_memory(name, target):
    if not (assemblers := find_assemblers()):
        pytest.skip("needs ptxas, from the nvidia-cuda-nvcc wheel or on PATH")
    assert from_ptxas(assemblers[0], build(name, target=target)).local_bytes == 0


@pytest.mark.parametrize("order", ["C", "F"])
def test_coarsened_slices_and_strided_views_give_the_scalars_results(order):
    rng = np.random.default_rng(0)
    origins, directions = rng.normal(size=(2, 700, 3)).astype("f4")
    arrays = [a.copy(order) for a in (origins, directions, rng.uniform(1, 2, (11, 4)).astype("f4"))]
    found = []
    for kernel in (kernels.rays, kernels.rays_in_scalars):
        coarsened = ox.kernel(coarsen=True, fma=False)(kernel.__wrapped__)
        coarsened.over(700)(*arrays, out := np.zeros((700, 3), "f4"))
        assert coarsened.compile(*arrays, out).tile
        found.append(out)
    np.testing.assert_array_equal(*found)


def test_a_singular_matrix_raises_from_a_coarsened_kernel():
    a, b = np.tile(np.eye(3), (600, 1, 1)), np.ones((600, 3))
    a[345, 2] = 3 * a[345, 0]
    solve = ox.kernel(coarsen=True)(kernels.solve.__wrapped__)
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        solve.over(600)(a, b, np.empty_like(b))


@pytest.mark.slow
@pytest.mark.torch
def test_the_benchmarks_references_accept_both_forms(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).with_name("benchmarks"))
    harness, benchmark = map(importlib.import_module, ("harness", "bench_small_arrays"))
    monkeypatch.setattr(harness, "DEVICE", "cuda" if rt.default_device().is_gpu else "cpu")
    solves = [benchmark.solve(5000, dtype) for dtype in (torch.float32, torch.float64)]
    for case in map(
        harness._with_reference, (benchmark.nbody(600), benchmark.rays(5000, 256), *solves)
    ):
        for call in (case.oxide, case.baselines[0].call):
            harness._check(case, "a kernel", call, case.expected)
        with pytest.raises(harness.WrongResultError):
            harness._check(case, "nothing", case.out.zero_, case.expected)
