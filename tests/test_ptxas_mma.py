"""The `mma.sync` GEMM fits the registers and the shared memory of every chip that relies on it."""

import itertools

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.matmul import sm80
from oxide.runtime.abi import ARCHITECTURES

from .test_ptxas import assemble, assert_in_registers  # noqa: F401 (a fixture)

CHIPS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120")
WHOLE, RAGGED = (4096,) * 3, (3, 4001, 4003, 4005)
SAMPLE = [
    ("sm_75", ox.f16, "CC", RAGGED, "mma-128x128"),
    ("sm_80", ox.bf16, "CF", WHOLE, "mma-128x256"),
    ("sm_86", ox.f16, "FC", RAGGED, "mma-128x128"),
    ("sm_89", ox.i8, "CF", WHOLE, "mma-128x128"),
    ("sm_100", ox.bf16, "FF", RAGGED, "mma-128x128"),
    ("sm_120", ox.f64, "CC", WHOLE, "mma-64x64"),
]


def every_case():
    """Every tile with the most demanding operands, and those that fill the registers with all."""
    kinds = [(ox.f16, "CC"), (ox.f16, "FC"), (ox.bf16, "CF"), (ox.bf16, "FF"), (ox.i8, "CF")]
    kinds += [(ox.f32, "CF"), (ox.f64, "CC")]
    for chip, (dtype, orders), shape in itertools.product(CHIPS, kinds, (WHOLE, RAGGED)):
        for m, n, *_ in sm80.tilings(rt.DeviceInfo(chip, 100), np.dtype(dtype)):
            if m * n >= 128 * 128 or dtype == ox.f64 or (orders, shape) == ("CC", RAGGED):
                yield chip, dtype, orders, shape, f"mma-{m}x{n}"


def last_launch(chip, dtype, orders, shape, variant):
    *batch, m, k, n = shape
    a, b = (
        rt.placeholder((*batch, *sides), dtype)
        if order == "C"
        else rt.placeholder((*batch, *sides[::-1]), dtype).transpose(*range(len(batch)), -1, -2)
        for sides, order in zip(((m, k), (k, n)), orders, strict=True)
    )
    plan, _ = plan_call(
        rt.DeviceInfo(chip, 100), ok.matmul, a, b, precision="tf32", variant=variant
    )
    return plan.launches[-1]


@pytest.mark.parametrize(
    "case",
    # The whole sweep takes many minutes of a core, so it runs with the GPU's sweeps.
    [
        pytest.param(c, marks=pytest.mark.slow if c in SAMPLE else pytest.mark.gpu)
        for c in every_case()
    ],
    ids=lambda case: f"{case[0]}-{case[1].__name__}-{case[2]}-{case[3][-1]}-{case[4]}",
)
def test_nothing_spills(assemble, case):  # noqa: F811
    launch, args = last_launch(*case)
    assert_in_registers(assemble(launch.kernel, *args, target=case[0]))


@pytest.mark.parametrize("chip", CHIPS)
def test_as_many_ctas_fit_an_sm_as_each_tiling_counts_on(chip):
    for tiling in (*sm80.TILINGS, *sm80.F64_TILINGS):
        config, stages = sm80.pipeline(tiling, rt.DeviceInfo(chip, 100))
        resident = ARCHITECTURES[chip].resident_blocks(
            32 * tiling.warps, stages * config.stage_bytes
        )
        assert stages >= 2
        assert resident >= tiling.ctas_per_sm
