"""What `run.py` asks of its workers. They import PyTorch, and it does not."""

import gc
import importlib
import importlib.metadata
import platform
import re
import subprocess
import time
from pathlib import Path

from workers import describe

LIBRARIES = (
    "nvidia-cublas",
    "nvidia-cublas-cu12",
    "nvidia-cudnn-cu13",
    "nvidia-cudnn-cu12",
    "llvmlite",
    "numba-cuda",
)
TRIES_FOR_MEMORY = 8


def start() -> None:
    """Raises unless PyTorch is there and can use the GPU, which it cannot after a fault."""
    import torch

    import harness  # noqa: F401

    torch.cuda.synchronize()
    gc.freeze()


def environment() -> dict[str, str]:
    """The code under test, the GPU, and the version of everything that the figures depend on."""
    import torch

    import oxide.runtime as rt

    source = str(Path(rt.__file__).parent)
    driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    found = {
        "commit": _output("git", "-C", source, "describe", "--always", "--dirty", "--exclude=*"),
        "source": source,
        "GPU": torch.cuda.get_device_name(),
        "driver": driver.partition("\n")[0],
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "nvcc": "".join(re.findall(r"V(\d[\d.]+)", _output("nvcc", "--version"))),
    }
    for library in LIBRARIES:
        for distribution in importlib.metadata.distributions(name=library):
            found.setdefault(library, distribution.version)
    return {name: value for name, value in found.items() if value}


def outline(benchmark: str, pattern: str) -> dict:
    """Its targets, its number of cases, and those in whose `str` the pattern is found."""
    module = importlib.import_module(f"bench_{benchmark}")
    return {
        "cases": len(module.CASES),
        "chosen": [at for at, case in enumerate(module.CASES) if re.search(pattern, str(case))],
        "median_targets": getattr(module, "MEDIAN_TARGETS", {}),
        "mean_targets": getattr(module, "MEAN_TARGETS", {}),
        "subsets": getattr(module, "SUBSETS", {}),
    }


def compile_case(benchmark: str, index: int) -> None:
    import harness

    for tries_left in reversed(range(TRIES_FOR_MEMORY)):
        try:
            harness.compile_case(_fresh_start(benchmark, index))
            break
        except Exception as error:
            if not (tries_left and "out of memory" in str(error).lower()):
                raise
        release_memory()  # The other workers hold the rest, but not for long.
        time.sleep(1)


def measure(benchmark: str, index: int) -> tuple[list[dict], list[str]]:
    """The results, and the failures of baselines."""
    import harness

    failures = []
    make_case = _fresh_start(benchmark, index)
    return harness.measure(make_case, lambda error: failures.append(describe(error))), failures


def release_memory() -> None:
    """Give the last case's arrays back to the driver. Raises if a fault has ruined the context."""
    import torch

    gc.collect()
    gc.freeze()  # What is left has been compiled, and would slow each later collection.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _fresh_start(benchmark: str, index: int):
    """The function that makes a case. No earlier case has a part in its data or settings."""
    import torch

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")  # Keeps tf32 out of the references.
    torch.backends.cudnn.benchmark = False
    return importlib.import_module(f"bench_{benchmark}").CASES[index]


def _output(*command: str) -> str:
    """Empty if the command is missing or fails."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
