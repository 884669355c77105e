"""The driver assembles one kernel of a library call while the next is being compiled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MOCK = Path(__file__).parents[1] / "packages/oxide-runtime/tests/mock_driver.py"

PROGRAM = f"""
import runpy, sys, threading
import oxide.kernels as ok, oxide.runtime as rt
from oxide.codegen.jit import dispatcher

mock = runpy.run_path({str(MOCK)!r})
compiled, loads, both_compiled = [], [], threading.Event()

class Driver(mock["MockDriver"]):
    def cuModuleLoadDataEx(self, *arguments):
        loads.append(both_compiled.wait(60))
        if sys.argv[1] == "refused":
            raise mock["RefusedError"]("INVALID_PTX")
        return super().cuModuleLoadDataEx(*arguments)

def observe(*build):
    compiled.append(build)
    if len(compiled) == 2:
        both_compiled.set()

driver = Driver()
dispatcher.observers.append(observe)
try:
    ok.sum(rt.empty((4, 2**22), "f4"), axis=1)
except rt.DeviceError as error:
    print(error)
print(len(compiled), all(loads), len(loads))
"""


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["loaded", "refused"])
def test_the_first_kernel_is_loading_while_the_second_is_compiled(outcome, tmp_path):
    pytest.importorskip("cuda.bindings")
    (script := tmp_path / "program.py").write_text(PROGRAM)
    settings = os.environ | {"OXIDE_CACHE_SIZE": "0", "OXIDE_DEVICE": "", "OXIDE_CHECK": ""}
    done = subprocess.run(
        [sys.executable, script, outcome], env=settings, text=True, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    if outcome == "loaded":
        assert done.stdout == "2 True 2\n"
    else:
        assert done.stdout.count("cannot load kernel reduce_rows") == 1
