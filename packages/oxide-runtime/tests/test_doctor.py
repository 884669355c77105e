"""`python -m oxide.runtime`, on this machine and on machines that a fake driver describes."""

import functools
import json
import os
import pathlib
import re
import sys

import pytest

import oxide.runtime as rt
from oxide.runtime import abi, discovery
from oxide.runtime.doctor import checks, main, probe


@pytest.fixture
def doctor(capsys):
    """Runs the command, and gives its status and its findings by name."""

    def run():
        status = main(["--json"])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        for finding in report["checks"]:
            assert finding["remedy"] or finding["status"] in ("ok", "note")
        return status, {finding["check"]: finding for finding in report["checks"]}

    return run


@pytest.fixture
def fake_driver(monkeypatch):
    """Lists a GPU for each compute capability given. A keyword makes that call fail."""
    cu = pytest.importorskip("cuda.bindings.driver")
    ok = cu.CUresult.CUDA_SUCCESS
    monkeypatch.setenv("OXIDE_DEVICE", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("OXIDE_CUDA_ARCH", raising=False)
    monkeypatch.setattr("oxide.runtime.cuda.driver._started_by", None)
    monkeypatch.setattr(discovery, "OPEN_BACKENDS", {})
    for module, name in (discovery, "_list_gpus"), (discovery, "_first_device"):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))

    def install(*capabilities, version=cu.CUDA_VERSION, pools=True, **failures):
        def attribute(which, ordinal):
            major, minor = capabilities[ordinal]
            values = {"MAJOR": major, "MINOR": minor, "SUPPORTED": pools, "COUNT": 132}
            return ok, values.get(which.name.rpartition("_")[2], 0)

        calls = {
            "cuInit": lambda flags: (ok if capabilities else cu.CUresult.CUDA_ERROR_NO_DEVICE,),
            "cuGetErrorString": lambda status: (ok, b"failed"),
            "cuDriverGetVersion": lambda: (ok, version),
            "cuDeviceGetCount": lambda: (ok, len(capabilities)),
            "cuDeviceGet": lambda ordinal: (ok, ordinal),
            "cuDeviceGetName": lambda length, ordinal: (ok, b"Fake"),
            "cuDeviceGetAttribute": attribute,
        }
        for name, error in failures.items():
            status = getattr(cu.CUresult, f"CUDA_ERROR_{error}")
            calls[name] = lambda *_, status=status: (status,)
        for name, call in calls.items():
            monkeypatch.setattr(cu, name, call)

    return install


@pytest.fixture
def launches_pass(monkeypatch):
    """The fake driver runs no code."""
    monkeypatch.setattr(probe, "run", lambda device: True)


def test_the_module_runs_as_a_command_without_the_compiler(run_python):
    result = run_python("""
        import runpy, sys
        sys.modules.update(dict.fromkeys(["oxide.ir", "oxide.codegen", "oxide.lang", "rich"]))
        runpy.run_module("oxide.runtime", run_name="__main__")
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert "ok       launch cpu         a prebuilt kernel gave the right result\n" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("no errors, ")
    assert "\x1b" not in result.stdout


@pytest.mark.gpu
def test_each_real_gpu_is_described_and_runs_the_prebuilt_kernel(doctor):
    status, found = doctor()
    assert status == 0, found
    assert re.match(r"CUDA \d+\.\d+, through cuda-bindings \d", found["driver"]["detail"])
    for gpu in rt.devices()[:-1]:
        assert found[str(gpu)]["detail"].startswith(f"{gpu.name}, {gpu.arch}, ")
        assert found[f"launch {gpu}"]["status"] == "ok"


def test_the_probes_ptx_takes_the_parameters_that_the_runtime_passes():
    declared = [int(bits) // 8 for bits in re.findall(rb"\.param \.u(\d+)", probe.PTX)]
    assert declared == [slot.size for slot in abi.parameter_slots([probe._X], 0)]


def test_a_working_gpu_has_no_warning(fake_driver, launches_pass, doctor):
    fake_driver((9, 0))
    status, found = doctor()
    assert (status, {finding["status"] for finding in found.values()}) == (0, {"ok"})
    assert found["cuda:0"]["detail"] == "Fake, sm_90a, 132 multiprocessors"
    assert found["default device"]["detail"] == "cuda:0 (Fake)"
    assert list(found)[-2:] == ["launch cuda:0", "launch cpu"]


@pytest.mark.parametrize(
    ("capability", "machine", "check", "remedy"),
    [
        ((7, 0), {}, "cuda:0", "use a newer GPU"),
        ((9, 0), {"pools": False}, "cuda:0", "unified memory"),
        ((9, 0), {"version": 11080}, "driver", "update the NVIDIA driver"),
        ((9, 0), {"cuInit": "SYSTEM_DRIVER_MISMATCH"}, "driver", "reboot, so that"),
        ((9, 0), {"cuInit": "STUB_LIBRARY"}, "driver", "`stubs` folder"),
        ((9, 0), {"cuInit": "UNKNOWN"}, "driver", "whether `nvidia-smi` works"),
        ((9, 0), {"cuDevicePrimaryCtxRetain": "OUT_OF_MEMORY"}, "launch cuda:0", "free some"),
        ((9, 0), {"cuDevicePrimaryCtxRetain": "DEVICE_UNAVAILABLE"}, "launch cuda:0", "to itself"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error_with_its_remedy(
    fake_driver, doctor, capability, machine, check, remedy
):
    fake_driver(capability, **machine)
    status, found = doctor()
    assert status == 1
    assert [name for name, finding in found.items() if finding["status"] == "error"] == [check]
    assert remedy in found[check]["remedy"]
    assert found["launch cpu"]["status"] == "ok"


def test_an_old_gpu_beside_a_good_one_is_a_warning(fake_driver, launches_pass, doctor):
    fake_driver((6, 1), (8, 0))
    status, found = doctor()
    assert (status, found["cuda:0"]["status"], found["cuda:1"]["status"]) == (0, "warning", "ok")
    assert "launch cuda:0" not in found


def test_hidden_gpus_are_a_warning_unless_one_is_asked_for(fake_driver, doctor, monkeypatch):
    fake_driver()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, found = doctor()
    assert (status, found["gpus"]["remedy"]) == (0, "unset CUDA_VISIBLE_DEVICES, which is ''")
    monkeypatch.setenv("OXIDE_DEVICE", "cuda")
    status, found = doctor()
    assert (status, found["default device"]["status"]) == (1, "error")


@pytest.mark.parametrize(("files", "expected"), [([], "warning"), (["nvidia0"], "error")])
def test_a_missing_driver_is_an_error_only_beside_a_gpu(
    fake_driver, doctor, monkeypatch, files, expected
):
    def start():
        raise RuntimeError("there is no libcuda")

    monkeypatch.setattr("oxide.runtime.cuda.driver.start", start)
    monkeypatch.setattr(pathlib.Path, "glob", lambda *_: files)
    driver = doctor()[1]["driver"]
    assert driver["status"] == expected
    assert driver["remedy"].startswith("install the NVIDIA driver")


@pytest.mark.parametrize(("gpus", "expected"), [([], (1, "error")), ([(9, 0)], (0, "note"))])
def test_llvm_is_needed_only_without_a_gpu(
    fake_driver, launches_pass, doctor, monkeypatch, gpus, expected
):
    fake_driver(*gpus)
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    status, found = doctor()
    assert (status, found["llvm"]["status"]) == expected
    assert found["launch cpu"]["detail"] == "not tried, since it needs LLVM"


def test_a_wrong_result_is_an_error(doctor, monkeypatch):
    monkeypatch.setattr(probe, "_LLVM", probe._LLVM.replace("add i32 %old", "sub i32 %old"))
    status, found = doctor()
    assert (status, found["launch cpu"]["detail"]) == (1, "a prebuilt kernel gave a wrong result")


def test_the_checker_is_a_warning_and_does_not_take_the_launch(doctor):
    with rt.check():
        status, found = doctor()
    assert (status, found["checker"]["remedy"]) == (0, "unset OXIDE_CHECK")


def test_a_check_that_raises_spares_the_others(doctor, monkeypatch):
    monkeypatch.setattr(checks, "host_platform", lambda: 1 / 0)
    status, found = doctor()
    assert (status, found["packages"]["detail"]) == (1, "ZeroDivisionError: division by zero")
    assert found["launch cpu"]["status"] == "ok"


@pytest.mark.parametrize(
    ("term", "no_color", "is_styled"),
    [("xterm", "", True), ("xterm", "1", False), ("dumb", "", False)],
)
def test_a_terminal_gets_colour_unless_it_declines(capsys, monkeypatch, term, no_color, is_styled):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("NO_COLOR", no_color)
    assert main([]) == 0
    assert capsys.readouterr().out.startswith("\x1b[32mok" if is_styled else "ok")


def test_a_closed_pipe_ends_it_quietly(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main([]) == 141


def test_ctrl_c_ends_it_quietly_after_the_lines_so_far(capsys, monkeypatch):
    def interrupt(device):
        raise KeyboardInterrupt

    monkeypatch.setattr(probe, "run", interrupt)
    assert main([]) == 130
    out, error = capsys.readouterr()
    assert ("default device" in out, error) == (True, "")
