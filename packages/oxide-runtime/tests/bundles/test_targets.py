"""Which code a device gets. The GPUs here are descriptions, and run nothing."""

import types

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.launching.geometry import geometry_of

X = rt.zeros(8, np.float32, "cpu")


@pytest.fixture
def saxpy(edited):
    """Gives a kernel with the variants `target.format`, whose symbols say which they are."""

    def make(*names, platform=None):
        def change(manifest):
            signature = manifest["kernels"][0]["signatures"][0]
            signature["variants"] = [
                variant
                | {"target": target, "format": format, "platform": platform}
                | {"symbol": f"{target.removeprefix('cpu:')}_{format}_{kind}"}
                for target, format in (name.split(".") for name in names)
                for kind, variant in zip(("fast", "general"), signature["variants"], strict=False)
            ]

        return rt.Bundle(edited(change)).saxpy

    return make


def gpu(arch, load=lambda image, device: None, capability=None):
    backend = types.SimpleNamespace(load=load)
    facts = {"name": arch, "arch": arch, "ordinal": 0, "sm_count": 1, "max_shared_bytes": 2**16}
    return rt.Device("cuda:0", **facts, open_backend=lambda: backend, capability=capability)


def chosen(kernel, device, x=X, blocks=1):
    signature, leaves = kernel.describe_call((2.0, x, X), {})
    return kernel.select_image(
        signature, leaves, device, geometry_of(blocks, 32, None, 0), False
    ).image.symbol


@pytest.mark.parametrize(
    ("arch", "best"),
    [
        ("sm_75", "sm_75_ptx"),
        ("sm_80", "sm_80_cubin"),
        ("sm_89", "sm_80_cubin"),
        ("sm_90a", "sm_90a_ptx"),
        ("sm_100a", "sm_80_ptx"),
        ("sm_120", "sm_80_ptx"),
    ],
)
def test_the_newest_code_that_runs(saxpy, arch, best):
    kernel = saxpy("sm_75.ptx", "sm_90a.ptx", "sm_80.ptx", "sm_80.cubin")
    assert chosen(kernel, gpu(arch)) == f"{best}_fast"


@pytest.mark.parametrize(
    ("arch", "capability", "best"),
    [
        ("sm_100a", (10, 0), "sm_100a_ptx"),
        ("sm_100", (10, 3), "sm_100_cubin"),
        ("sm_100", (11, 0), "sm_100_ptx"),
        ("sm_120", (13, 0), "sm_120_ptx"),
        ("sm_86", (9, 0), "sm_80_ptx"),
    ],
)
def test_a_cubin_must_suit_the_chip_itself(saxpy, arch, capability, best):
    plain = (f"sm_{n}.{format}" for n in (80, 100, 120) for format in ("ptx", "cubin"))
    kernel = saxpy(*plain, "sm_100a.ptx", "sm_90a.ptx")
    assert chosen(kernel, gpu(arch, capability=capability)) == f"{best}_fast"


def test_ptx_stands_in_for_a_cubin_that_the_driver_refuses(saxpy):
    def refuse(image, device):
        raise rt.DeviceError("no binary for this GPU")

    assert chosen(saxpy("sm_80.ptx", "sm_80.cubin"), gpu("sm_80", refuse)) == "sm_80_ptx_fast"


def test_the_general_variant_takes_what_the_fast_one_cannot(saxpy):
    kernel, device = saxpy("sm_80.ptx"), gpu("sm_80")
    beyond_32_bits = np.broadcast_to(np.float32(0), 2**31)
    assert chosen(kernel, device, blocks=2**21 - 1) == "sm_80_ptx_fast"
    assert chosen(kernel, device, blocks=2**21) == "sm_80_ptx_general"
    for x in (X[1:], X[::2], X[::-1], beyond_32_bits):
        assert chosen(kernel, device, x) == "sm_80_ptx_general"


@pytest.mark.parametrize("device", [gpu("sm_75"), gpu("sm_120"), rt.device("cpu")], ids=repr)
def test_a_device_with_no_code(saxpy, device):
    message = f"no code that {device} can run; the bundle holds sm_80, sm_90a; build it for "
    with pytest.raises(rt.LaunchError, match=message + device.target):
        chosen(saxpy("sm_80.cubin", "sm_90a.ptx"), device)


def test_cpu_code_for_another_platform(saxpy):
    kernel = saxpy("cpu:sm_90a.object", platform="linux-vax")
    with pytest.raises(rt.LaunchError, match="holds cpu:sm_90a on linux-vax; build it for cpu"):
        kernel.over(8)(2.0, X[:4], X[4:])
