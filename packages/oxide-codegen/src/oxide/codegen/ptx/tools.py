"""Finds and runs NVIDIA's command-line tools, all of which are optional."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from oxide.codegen.errors import CompileError

_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")


def find_tools(name: str) -> list[str]:
    """The program on `PATH`, then those in NVIDIA's wheels, then in the toolkit of `CUDA_HOME`."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or ()
    folders = [folder for root in roots for folder in sorted(Path(root).glob("cu*/bin"))]
    folders += [Path(home, "bin") for home in map(os.environ.get, _TOOLKIT_VARIABLES) if home]
    found = [shutil.which(name), *(shutil.which(name, path=folder) for folder in folders)]
    return [path for path in dict.fromkeys(found) if path]


def assemble(ptx: bytes, chip: str) -> bytes:
    """The cubin from the first ptxas that takes the PTX. Raises `CompileError`."""
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx)
        for ptxas in find_tools("ptxas"):
            command = [ptxas, f"-arch={chip}", "-lineinfo", "-o", "kernel.cubin", "kernel.ptx"]
            try:
                done = subprocess.run(command, capture_output=True, errors="replace", cwd=folder)
            except OSError as error:
                problems.append(f"{ptxas} failed: {error}")
                continue
            if not done.returncode:
                return Path(folder, "kernel.cubin").read_bytes()
            problems.append(f"{ptxas} failed: {(done.stdout + done.stderr).strip()}")
    raise CompileError(
        f"cannot make a cubin for {chip}: {'; '.join(problems) or 'there is no ptxas'}",
        "`pip install -U nvidia-cuda-nvcc` gives a ptxas; a bundle also works without cubins",
    )
