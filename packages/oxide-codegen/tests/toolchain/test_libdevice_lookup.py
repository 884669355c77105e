import math
import site
import sys

import pytest

import oxide.lang as ox
from oxide.codegen.ptx import libdevice


@pytest.fixture
def compile_sine(monkeypatch):
    """Compiles with nothing remembered of where libdevice is."""
    for name in ("_path", "identity", "_slice"):
        monkeypatch.setattr(libdevice, name, getattr(libdevice, name).__wrapped__)

    @ox.kernel
    def sine(x):
        x[0] = math.sin(x[0])

    return lambda: sine.compile(ox.spec(ox.f32), target="sm_80")


def test_a_missing_library_lists_the_places_searched_and_what_to_install(compile_sine, monkeypatch):
    def find_nothing(name):
        raise RuntimeError('Failure finding "libdevice.10.bc"')

    monkeypatch.setattr(pytest.importorskip("cuda.pathfinder"), "find_bitcode_lib", find_nothing)
    monkeypatch.setenv("CUDA_HOME", r"C:\CUDA\v13.0")
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    with pytest.raises(ox.CompileError, match="needs libdevice") as caught:
        compile_sine()
    places = [site.getsitepackages()[0], r"CUDA_HOME: C:\CUDA\v13.0", "CONDA_PREFIX: not set"]
    for part in [*places, "libdevice.10.bc", "pip install nvidia-nvvm"]:
        assert part in str(caught.value)


def test_a_missing_pathfinder_says_what_to_install(compile_sine, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(ox.CompileError, match=r"cannot be imported.*\n.*pip install .*pathfinder"):
        compile_sine()
