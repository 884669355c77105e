"""What `oxide doctor` adds to the runtime's checks."""

import json
import os
import sys

import pytest

import oxide.runtime as rt
from oxide.codegen.cli import main
from oxide.codegen.ptx import libdevice, tools
from oxide.runtime.doctor import checks, probe


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs the command with an empty cache, and gives its status and its findings by name."""
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("OXIDE_CACHE_SIZE", raising=False)

    def run():
        status = main(["doctor", "--json"])
        findings = json.loads(capsys.readouterr().out)["checks"]
        return status, {finding["check"]: finding for finding in findings}

    return run


def test_a_sound_installation_passes_and_is_left_as_it_was(doctor, tmp_path):
    status, found = doctor()
    assert status == 0, found
    names = ["llvm", "launch cpu", "cache", "libdevice", "compile cpu"]
    assert [found[name]["status"] for name in names] == ["ok"] * 5
    assert "OXIDE_CACHE_SIZE" not in os.environ
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_each_real_gpu_runs_both_kernels(doctor):
    status, found = doctor()
    assert status == 0, found
    for gpu in rt.devices()[:-1]:
        assert (found[f"launch {gpu}"]["status"], found[f"compile {gpu}"]["status"]) == ("ok", "ok")


@pytest.mark.skipif(not tools.find_tools("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("chip", ["sm_75", "sm_90a", "sm_120"])
def test_the_prebuilt_kernel_assembles(chip):
    assert tools.assemble(probe.PTX, chip).startswith(b"\x7fELF")


@pytest.mark.parametrize(("limit", "expected"), [("big", (1, "error")), ("0", (0, "note"))])
def test_the_caches_limit_does_not_stop_the_other_checks(doctor, monkeypatch, limit, expected):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", limit)
    status, found = doctor()
    assert (status, found["cache"]["status"]) == expected
    assert found["compile cpu"]["status"] == "ok"
    assert os.environ["OXIDE_CACHE_SIZE"] == limit


def test_a_cache_that_cannot_be_made_is_a_warning(doctor, monkeypatch):
    monkeypatch.setenv("OXIDE_CACHE_DIR", __file__)
    status, found = doctor()
    assert (status, found["cache"]["status"]) == (0, "warning")
    assert "OXIDE_CACHE_DIR" in found["cache"]["remedy"]


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "error"), (False, "warning")])
def test_only_a_gpu_needs_libdevice(doctor, monkeypatch, has_gpu, expected):
    # Both answers are kept, and must not be found without cuda-pathfinder.
    libdevice.identity()
    rt.devices()
    monkeypatch.setattr(libdevice, "_path", libdevice._path.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    monkeypatch.setattr(checks, "has_gpu", lambda: has_gpu)
    finding = doctor()[1]["libdevice"]
    assert finding["status"] == expected
    assert finding["remedy"].startswith("pip install nvidia-nvvm")


def test_a_missing_tool_is_a_note(doctor, monkeypatch):
    monkeypatch.setattr(tools, "find_tools", lambda name: [])
    status, found = doctor()
    assert (status, found["ptxas"]["status"]) == (0, "note")
    assert found["ptxas"]["remedy"] == "pip install nvidia-cuda-nvcc"


def test_without_llvm_the_compiler_is_not_tried(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    status, found = doctor()
    assert (status, found["llvm"]["status"], found["compile"]["status"]) == (1, "error", "note")
