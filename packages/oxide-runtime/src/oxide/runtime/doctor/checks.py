"""The checks that need only the runtime, and the remedy for each way that they can fail."""

import importlib
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata

from oxide.runtime import discovery
from oxide.runtime.abi.cpu_entry import host_platform
from oxide.runtime.backend import Device
from oxide.runtime.discovery import GpuList, list_gpus
from oxide.runtime.doctor import probe
from oxide.runtime.doctor.report import Finding, Status, describe, guarded
from oxide.runtime.errors import DeviceError
from oxide.runtime.scope import LAUNCH_MODE, launch_mode

REINSTALL = "reinstall Oxide in a new virtual environment"
INSTALL_LLVM = "pip install --force-reinstall --no-deps llvmlite"

_PACKAGES = ("oxide-runtime", "oxide-ir", "oxide-codegen", "oxide-kernels")


def runtime_findings(*, needs_llvm: bool = False) -> Iterator[Finding]:
    """Run every check. Missing LLVM is no error on a machine with a GPU, unless `needs_llvm`."""
    yield from guarded("packages", REINSTALL, _packages)
    yield from guarded("driver", REINSTALL, _driver)
    yield from guarded("llvm", INSTALL_LLVM, _llvm, needs_llvm)
    yield from guarded("default device", REINSTALL, _default_device)
    yield from _checker()
    yield from on_each_device("launch", "a prebuilt kernel", probe.run)


def on_each_device(name: str, kernel: str, run: Callable[[Device], bool]) -> Iterator[Finding]:
    """Yield a finding for each device. `run` launches `kernel` there and checks its result."""
    for device in [*_gpus(), discovery.device("cpu")]:
        check = f"{name} {device}"
        if not device.is_gpu and llvm_problem():
            yield Finding(check, "note", "not tried, since it needs LLVM")
            continue
        # A checked or interpreted launch would run on the CPU, and not test the device.
        try:
            with launch_mode(None):
                problem = None if run(device) else f"{kernel} gave a wrong result"
        except Exception as error:
            problem = describe(error)
        if problem is None:
            yield Finding(check, "ok", f"{kernel} gave the right result")
        else:
            remedy = _gpu_remedy(problem) if device.is_gpu else _cpu_remedy()
            yield Finding(check, "error", problem, remedy)


def oxide_versions() -> str:
    """Each of Oxide's packages that is installed, with its version."""
    found = [f"{name} {version}" for name in _PACKAGES if (version := _version(name))]
    return ", ".join(found) or "Oxide run from its source"


def llvm_problem() -> str | None:
    """Why LLVM cannot be used, if it cannot."""
    try:
        importlib.import_module("llvmlite.binding")
    except Exception as error:  # A library that does not load raises `OSError`.
        return f"llvmlite cannot be imported ({error})"
    return None


def has_gpu() -> bool:
    return bool(_gpus())


def _gpus() -> list[Device]:
    try:
        return list(list_gpus().gpus.values())
    except Exception:  # The driver's check reports it.
        return []


def _cpu_remedy() -> str:
    return f"{INSTALL_LLVM}; a sandbox must also let the process run code that it generates"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _packages() -> Iterator[Finding]:
    python = f"Python {platform.python_version()} on {host_platform()}"
    yield Finding("packages", "ok", f"{oxide_versions()}\n{python}, NumPy {_version('numpy')}")


def _driver() -> Iterator[Finding]:
    found = list_gpus()
    if not found.has_driver:
        # A machine that has no GPU needs no driver.
        status: Status = "error" if found.unusable else "warning"
        detail = found.absence if found.unusable else f"no GPU can be used: {found.absence}"
        yield Finding("driver", status, detail, _gpu_remedy(found.absence))
        return
    from oxide.runtime.cuda import driver

    versions = f"CUDA {driver.version()}, through cuda-bindings {_version('cuda-bindings')}"
    yield Finding("driver", "ok", versions)
    yield from _each_gpu(found)


def _each_gpu(found: GpuList) -> Iterator[Finding]:
    ordinals = sorted({*found.gpus, *found.unusable})
    if not ordinals:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        remedy = "see whether `nvidia-smi` lists one; a container needs `--gpus all`"
        if visible is not None:
            remedy = f"unset CUDA_VISIBLE_DEVICES, which is {visible!r}"
        yield Finding("gpus", "warning", found.absence, remedy)
    for ordinal in ordinals:
        if gpu := found.gpus.get(ordinal):
            detail = f"{gpu.name}, {gpu.arch}, {gpu.sm_count} multiprocessors"
            yield Finding(str(gpu), "ok", detail)
        else:
            problem = found.unusable[ordinal]
            status: Status = "warning" if found.gpus else "error"
            yield Finding(f"cuda:{ordinal}", status, problem, _gpu_remedy(problem))


def _llvm(is_needed: bool) -> Iterator[Finding]:
    if problem := llvm_problem():
        asks_for_cpu = os.environ.get("OXIDE_DEVICE", "").startswith("cpu")
        status: Status = "error" if is_needed or asks_for_cpu or not has_gpu() else "note"
        users = "the compiler and the CPU device need" if is_needed else "the CPU device needs"
        yield Finding("llvm", status, f"{users} it, and {problem}", INSTALL_LLVM)
    else:
        llvm = ".".join(map(str, importlib.import_module("llvmlite.binding").llvm_version_info))
        yield Finding("llvm", "ok", f"LLVM {llvm}, through llvmlite {_version('llvmlite')}")


def _default_device() -> Iterator[Finding]:
    name = "default device"
    try:
        with warnings.catch_warnings(action="ignore"):  # An unusable GPU is reported already.
            device = discovery.default_device()
    except DeviceError as error:
        remedy = "unset OXIDE_DEVICE, or set it to a device that passes its launch below"
        yield Finding(name, "error", str(error), remedy)
        return
    reason = ", chosen by OXIDE_DEVICE" if os.environ.get("OXIDE_DEVICE") else ""
    yield Finding(name, "ok", f"{device} ({device.name}){reason}")


def _checker() -> Iterator[Finding]:
    if LAUNCH_MODE.get() == "debug":
        detail = "OXIDE_DEBUG is set, so kernels run in the Python interpreter"
        yield Finding("debugger", "warning", detail, "unset OXIDE_DEBUG")
    elif LAUNCH_MODE.get() == "check":
        detail = "OXIDE_CHECK is set, so every launch runs on the CPU under the race checker"
        yield Finding("checker", "warning", detail, "unset OXIDE_CHECK")


_UPDATE = "update the NVIDIA driver"
_UNKNOWN = "see whether `nvidia-smi` works, and if not, reinstall the NVIDIA driver and reboot"

_BY_SYMPTOM = {
    "cuda-bindings package cannot be imported": "pip install --force-reinstall cuda-bindings",
    "driver cannot be loaded": (
        "install the NVIDIA driver, or start a container with `--gpus all`; no toolkit is needed"
    ),
    "the driver supports CUDA": _UPDATE,
    "OXIDE_CUDA_ARCH": "unset OXIDE_CUDA_ARCH",
    "or newer": "use a newer GPU, or hide this one with CUDA_VISIBLE_DEVICES",
    "no memory pools": f"{_UPDATE}; on a virtual GPU, have unified memory enabled",
    "SYSTEM_DRIVER_MISMATCH": "reboot, so that the driver's kernel module matches its library",
    "COMPAT_NOT_SUPPORTED": "take CUDA's `compat` folder off the library path",
    "STUB_LIBRARY": "take CUDA's `stubs` folder off the library path",
    "SYSTEM_NOT_READY": "start the nvidia-fabricmanager service, at the driver's version",
    "INSUFFICIENT_DRIVER": _UPDATE,
    "UNSUPPORTED_PTX_VERSION": _UPDATE,
    "JIT_COMPILER_NOT_FOUND": "install the driver's libnvidia-ptxjitcompiler",
    "OUT_OF_MEMORY": "free some of the GPU's memory; `nvidia-smi` lists the processes that hold it",
    "DEVICE_UNAVAILABLE": "another process has the GPU to itself; `nvidia-smi` says which",
}


def _gpu_remedy(problem: str) -> str:
    """Return the remedy for a driver or GPU error, given its text."""
    return next((remedy for symptom, remedy in _BY_SYMPTOM.items() if symptom in problem), _UNKNOWN)
