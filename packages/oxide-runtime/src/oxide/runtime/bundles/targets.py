"""Which of a kernel's variants a device can run, and which it had better."""

from collections.abc import Sequence
from typing import Any

from oxide.runtime.abi import ARCHITECTURES, Architecture
from oxide.runtime.abi.cpu_entry import host_platform
from oxide.runtime.backend import Device
from oxide.runtime.bundles.contents import Variant
from oxide.runtime.errors import DeviceError, LaunchError


def runnable(variants: Sequence[Variant], device: Device) -> list[Variant]:
    """The variants for `device`, best first. Raises `LaunchError` if there are none."""

    def rank(variant: Variant) -> tuple[Any, ...]:
        contract, chip = variant.image.contract, _chip(variant)
        major, minor = chip.capability
        is_too_large = contract.shared_bytes > device.max_shared_bytes
        is_general = contract.max_blocks is None
        is_ptx = variant.image.format != "cubin"
        return is_too_large, -major, -minor, chip.is_plain, is_general, is_ptx

    found = sorted((variant for variant in variants if _runs_on(variant, device)), key=rank)
    if not found:
        held = ", ".join(dict.fromkeys(_spell(v.target, v.platform) for v in variants))
        needed = _spell(device.target, None if device.is_gpu else host_platform())
        raise LaunchError(
            f"kernel {variants[0].image.name} has no code that {device} can run; "
            f"the bundle holds {held}; build it for {needed}"
        )
    return found


def first_loadable(variants: Sequence[Variant], device: Device) -> Variant:
    """Only the driver knows whether it is new enough for a cubin, and the chip old enough."""
    for variant in variants[:-1]:
        try:
            if variant.image.format == "cubin":
                device._backend.load(variant.image, device)
        except DeviceError:
            continue
        return variant
    return variants[-1]


def _chip(variant: Variant) -> Architecture:
    return ARCHITECTURES[variant.target.removeprefix("cpu:")]


def _runs_on(variant: Variant, device: Device) -> bool:
    if variant.platform != (None if device.is_gpu else host_platform()):
        return False
    built, actual = _chip(variant), ARCHITECTURES[device.arch]
    if not built.is_plain:
        return built is actual
    if variant.image.format == "cubin" and built.capability[0] != device._capability[0]:
        return False
    return built.capability <= actual.capability


def _spell(target: str, platform: str | None) -> str:
    return target if platform is None else f"{target} on {platform}"
