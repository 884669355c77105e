"""What is slow to import is imported only by a program that uses it."""

import os
import subprocess
import sys

import pytest

SLOW = (
    *("ml_dtypes", "llvmlite.binding", "oxide.ir.passes", "oxide.ir.analysis"),
    *("oxide.codegen.llvm", "oxide.codegen.checker.tracking", "oxide.codegen.jit.tuning"),
    "oxide.codegen.frontend.source.matching",
    "oxide.codegen.frontend.library.routines.operands",
)
PRELUDE = "import sys, numpy as np, oxide.kernels as ok, oxide.lang as ox, oxide.runtime as rt\n"

EVERY_FAMILY = """
from oxide.kernels.dispatch.frame import plan_call

def calls(x, half, heads):
    ok.matmul(half, half), ok.conv2d(heads, heads, padding=1), ok.attention(heads, heads, heads)
    ok.sum(x), ok.mean(x), ok.argmax(x), ok.cumsum(x), ok.softmax(x), ok.layer_norm(x, None, None)
    ok.dequantize(ok.quantize(x, ox.i8)), ok.random.uniform(seed=1, out=half)

arrays = (((256, 256), ox.f32), ((256, 256), ox.f16), ((8, 64, 16, 64), ox.f16))
plan = plan_call(rt.DeviceInfo("sm_90a", 132), calls, *(rt.placeholder(*a) for a in arrays))[0]
assert len(plan.compile()) > 10
"""

NARROW_FLOATS = """
def third(x):
    import ml_dtypes
    return ml_dtypes.bfloat16(x / 3) + ml_dtypes.finfo(ox.f8e5m2).eps.real

@ox.kernel
def kernel(out):
    out[0] = ox.bf16(out[0] / 3).real
    out[1] = ox.bf16x2(out[1] / 3).high
    out[2] = third(out[2])

assert "ml_dtypes" not in sys.modules
kernel[1, 1](out := np.ones(3))
assert [*out] == [171 / 512, 171 / 512, 150 / 256], out
"""


def imported(program, folder):
    """Which of the slow modules a new process has after `program`."""
    (script := folder / "program.py").write_text(f"{PRELUDE}{program}\nprint(*sys.modules)")
    settings = os.environ | {"OXIDE_CACHE_DIR": str(folder), "OXIDE_DEVICE": "cpu"}
    modules = subprocess.check_output([sys.executable, script], env=settings, text=True).split()
    return {*modules} & {*SLOW}


def test_importing_the_library_imports_nothing_slow_and_hides_no_name(tmp_path):
    program = """
assert "oxide.kernels.scan.rows" not in sys.modules
import oxide.kernels.scan.rows, oxide.kernels.attention.sm90, oxide.kernels.random.api
assert all(callable(getattr(ok, name)) for name in ok.__all__ if name != "random")
assert {*ok.__all__} <= {*dir(ok)} and {*ox.__all__} <= {*dir(ox)}
assert ok.scan._torchdynamo_disable and ok.random.normal._torchdynamo_disable
assert not hasattr(ok, "no_such_name") and not hasattr(ox, "no_such_name")
"""
    assert imported(program, tmp_path) == set()


@pytest.mark.slow
def test_what_is_reached_without_its_public_name_is_complete(tmp_path):
    program = """
import pkgutil
from oxide.codegen.checker import emit, routines, tracking
known = len(routines.ROUTINES)
for module in pkgutil.iter_modules(tracking.__path__):
    __import__(f"{tracking.__name__}.{module.name}")
assert len(routines.ROUTINES) == known

tuned = ox.autotune([{"shared_bytes": 0}])(ox.kernel(lambda x: None))
assert type(tuned).over._torchdynamo_disable
assert type(ok.quantize(np.ones(4, "f4"), ox.i8)).__init__._torchdynamo_disable
"""
    assert "oxide.codegen.jit.tuning" in imported(program, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        "assert rt.empty(1, 'bfloat16').dtype.itemsize == 2",
        "assert ox.spec('float8_e5m2').array.dtype.itemsize == 1",
        "assert ok.sum(np.ones(3), dtype='bfloat16').dtype.name == 'bfloat16'",
    ],
)
def test_a_narrow_float_can_be_named_before_its_library_is_imported(program, tmp_path):
    assert "ml_dtypes" in imported(program, tmp_path)


@pytest.mark.slow
def test_a_kernel_can_be_the_first_to_use_a_narrow_float(tmp_path):
    assert "oxide.ir.passes" in imported(NARROW_FLOATS, tmp_path)
    assert "ml_dtypes" in imported(NARROW_FLOATS, tmp_path)


@pytest.mark.slow
def test_only_narrow_floats_need_ml_dtypes_and_a_warm_start_needs_no_compiler(tmp_path):
    cold = imported(EVERY_FAMILY, tmp_path)
    assert "llvmlite.binding" in cold
    assert "ml_dtypes" not in cold
    assert imported(EVERY_FAMILY, tmp_path) == set()
