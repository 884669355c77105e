"""What the compiled reductions, scans and norms must not contain, since it would slow them."""

import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

from .reference import H100

MATRIX = rt.placeholder((8192, 4096), ox.f32)
SHORT_ROWS = rt.placeholder((2**20, 32), ox.f32)


def compiled(call):
    return plan_call(H100, call)[0].compile()


@pytest.mark.parametrize(
    "call",
    [
        lambda: ok.sum(MATRIX),
        lambda: ok.sum(MATRIX, 0),
        lambda: ok.cumsum(SHORT_ROWS, 1),
        lambda: ok.cumsum(MATRIX, 1, variant="warps"),
        lambda: ok.cumsum(MATRIX, 0, variant="blocks"),
        lambda: ok.rms_norm(MATRIX, MATRIX[0], variant="shared"),
    ],
    ids=["sum", "column sum", "segmented scan", "row scan", "column scan", "rms_norm"],
)
def test_no_int_is_checked_for_overflow(call):
    for kernel in compiled(call):
        assert "OverflowError" not in kernel.ir


def test_a_norm_decides_on_its_fallback_with_no_barrier():
    (kernel,) = compiled(lambda: ok.layer_norm(MATRIX, MATRIX[0], MATRIX[1]))
    assert "vote.sync" in kernel.ptx
    assert ".red." not in kernel.ptx
