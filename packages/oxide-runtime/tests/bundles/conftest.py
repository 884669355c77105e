import json
from pathlib import Path

import pytest

import oxide.runtime as rt
from oxide.runtime.abi.cpu_entry import host_platform
from oxide.runtime.bundles import container


@pytest.fixture(scope="session")
def version_1():
    return Path(__file__).with_name("version_1.oxk")


@pytest.fixture(scope="session")
def version_2():
    return Path(__file__).with_name("version_2.oxk")


@pytest.fixture(scope="session")
def runnable():
    """Skips the test unless the default device can run those files."""
    if not rt.default_device().is_gpu and host_platform() != "linux-x86_64":
        pytest.skip("needs a GPU, or Linux on x86-64")
    if rt.default_device().target.startswith("cpu") and rt.default_device().arch != "sm_90a":
        pytest.skip("needs a GPU, or the CPU's model of sm_90a")


@pytest.fixture(scope="session")
def edited(version_1):
    """Gives the bytes of a file with a good checksum, after a change to its manifest."""

    def edit(change, path=version_1):
        sections = container.unpack(path.read_bytes())
        manifest = json.loads(sections["manifest"])
        change(manifest)
        return container.pack(sections | {"manifest": json.dumps(manifest).encode()})

    return edit
