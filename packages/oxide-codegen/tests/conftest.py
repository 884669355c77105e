"""Gives the kernels that a test runs to NVIDIA's assembler too, which needs no GPU."""

import os
import subprocess

import pytest

import oxide.runtime as rt
from oxide.codegen.cli.inspect.machine_code import find_assemblers, from_ptxas
from oxide.codegen.jit import dispatcher
from oxide.codegen.ptx import linker
from oxide.codegen.ptx.tools import find_tools
from oxide.codegen.target import Target
from oxide.runtime.abi import ARCHITECTURES


@pytest.fixture
def assembled(request, monkeypatch):
    """Assembles for the oldest chip that has the features which the test `needs`, and for sm_90a.

    With `OXIDE_ALL_TARGETS=1`, for every chip that has them.
    """
    assemblers = find_assemblers()
    if not assemblers:
        pytest.skip("needs ptxas, from the nvidia-cuda-nvcc wheel or on PATH")
    needed = {name for marker in request.node.iter_markers("needs") for name in marker.args}
    chips = [name for name, chip in ARCHITECTURES.items() if needed <= chip.features]
    if not os.environ.get("OXIDE_ALL_TARGETS"):
        chips = [name for name in chips if name in (chips[0], "sm_90a")]
    done = set()

    def assemble(kernel, signature, compiled):
        if (kernel, signature) not in done:
            done.add((kernel, signature))
            for chip in chips:
                build = kernel._compile(signature, Target.named(chip), compiled._example)
                from_ptxas(assemblers[0], build)

    monkeypatch.setattr(dispatcher, "observers", [*dispatcher.observers, assemble])


@pytest.fixture(scope="session")
def machine_code():
    """Skips the test on a GPU that cannot run cubins for its target, as under OXIDE_CUDA_ARCH."""
    device = rt.default_device()
    if device._capability[0] != ARCHITECTURES[device.arch].capability[0]:
        pytest.skip(f"needs a GPU that runs machine code for {device.arch}")


@pytest.fixture(scope="session")
def nvjitlink():
    """Skips the test unless kernels can be linked with C++."""
    try:
        linker.link(b".version 7.4\n.target sm_75\n.address_size 64\n", {}, "sm_75")
    except linker.NoLinkerError:
        pytest.skip("needs nvJitLink, from the nvidia-nvjitlink wheel")


@pytest.fixture(scope="session")
def nvcc(tmp_path_factory):
    """Runs nvcc in a folder, which is the function's `folder`."""
    folder = tmp_path_factory.mktemp("nvcc")
    (folder / "empty.cu").write_text("#include <cub/version.cuh>\n")

    def attempt(path, *arguments):
        command = [path, *map(str, arguments)]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    working = (
        path for path in find_tools("nvcc") if not attempt(path, "-E", "empty.cu").returncode
    )
    path = next(working, None)
    if path is None:
        pytest.skip("needs nvcc, CUB and a C++ compiler")

    def run(*arguments):
        done = attempt(path, *arguments)
        assert done.returncode == 0, done.stdout + done.stderr

    run.folder = folder
    return run
