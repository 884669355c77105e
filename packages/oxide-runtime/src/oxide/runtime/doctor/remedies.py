"""What to do about each way in which the driver or a GPU can fail."""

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


def for_gpu(problem: str) -> str:
    """The remedy for the text of an error."""
    return next((cure for symptom, cure in _BY_SYMPTOM.items() if symptom in problem), _UNKNOWN)
