"""The programs of `docs/bundles.md`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[4] / "docs"
PROGRAM = DOCS / "examples/launch_saxpy.c"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the page's two scripts, and the bundle that the first builds."""
    folder, page = tmp_path_factory.mktemp("page"), (DOCS / "bundles.md").read_text("utf-8")
    scripts = re.findall(r"^```python\n(.*?)^```$", page, re.S | re.M)
    for name, script in zip(("ops.py", "service.py"), scripts, strict=True):
        (folder / name).write_text(script, "utf-8")
    subprocess.check_call([sys.executable, "ops.py"], cwd=folder)
    return folder


@pytest.mark.needs("async_copy")
def test_the_service_runs(folder):
    printed = subprocess.check_output([sys.executable, "service.py"], cwd=folder, text=True)
    assert printed == "[1. 3. 5. 7.]\n"


def test_the_c_program_compiles(nvcc):
    nvcc("-Xcompiler", "-Wall,-Wextra,-Werror", "-c", PROGRAM, "-o", "launch_saxpy.o")
    assert b"cuLaunchKernel" in (nvcc.folder / "launch_saxpy.o").read_bytes()


@pytest.mark.gpu
@pytest.mark.needs("async_copy")
@pytest.mark.skipif(sys.platform != "linux", reason="finds the driver's library as Linux lists it")
def test_the_c_program_launches_the_kernel(nvcc, folder):
    # There may be no `libcuda.so` to link with, but this process has loaded the real library.
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    nvcc("-cudart", "none", "--no-device-link", PROGRAM, "-Xlinker", driver, "-o", "launch_saxpy")
    command = [nvcc.folder / "launch_saxpy", folder / "ops.oxk", "saxpy/0/sm_80/general.ptx"]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "y[999] = 2997",
        "block 3, thread 231: index 999, length 999",
    ]
