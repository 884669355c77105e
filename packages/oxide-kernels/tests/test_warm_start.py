"""A second process plans and compiles the library's calls with neither the frontend nor LLVM."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import hashlib, sys
import oxide.kernels as ok, oxide.lang as ox, oxide.runtime as rt
from oxide.codegen.frontend import evaluator
from oxide.kernels.dispatch.frame import plan_call

X, HEADS = rt.placeholder((4096, 4096), ox.bf16), rt.placeholder((8, 8, 4096, 64), ox.bf16)
FLOATS = rt.placeholder((2**20,), ox.f32)

def calls(bias):
    ok.matmul(X, X.T, epilogue=lambda v, row, col: max(v + bias[col], 0))
    ok.attention(HEADS, HEADS, HEADS)
    ok.softmax(X)
    ok.quantize(X, "int4")

def with_operators():
    ok.scan(lambda a, b: a + b, FLOATS, 0.0)
    ok.reduce(max, FLOATS, 0.0, transform=abs)

def code(*call):
    builds = plan_call(rt.DeviceInfo("sm_90a", 132), *call)[0].compile()
    assert len(builds) >= 2
    return hashlib.sha256("".join(one.ptx for one in builds).encode()).hexdigest()

if sys.argv[1] == "warm":
    evaluator._Evaluator = None
# `ox.result_type` of an operator is found on the default device, which may be the CPU.
print(code(calls, X[0]), "llvmlite.binding" in sys.modules, code(with_operators))
"""


@pytest.mark.slow
def test_the_library_starts_warm(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)

    def run(seed, start):
        settings = {"OXIDE_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        command = [sys.executable, script, start]
        return subprocess.check_output(command, env=os.environ | settings, text=True).split()

    first, has_llvm, second = run("1", "cold")
    assert has_llvm == "True"
    assert run("2", "warm") == [first, "False", second]
