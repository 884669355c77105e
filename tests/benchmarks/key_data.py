"""The distributions of keys on which sorting, selection and histograms are timed."""

import torch

import harness

KINDS = ("uniform", "sorted", "few-valued", "skewed")


def keys(kind: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Floats from 0 to 1, or integers over the dtype's range. Rows ascend if they are sorted.

    Few-valued keys take 16 values. Half of skewed ones lie in the lowest 256th of the range.
    """
    if kind == "few-valued":
        values = keys("uniform", 16, dtype=dtype)
        return values[torch.randint(16, shape, device=harness.DEVICE, dtype=torch.int32)]
    if dtype.is_floating_point:
        x = torch.rand(
            shape, device=harness.DEVICE, dtype=torch.promote_types(dtype, torch.float32)
        )
        x = (x.pow_(8) if kind == "skewed" else x).to(dtype)
    else:
        info = torch.iinfo(dtype)
        x = torch.randint(info.min, info.max, shape, device=harness.DEVICE, dtype=dtype)
        if kind == "skewed":
            x = (x & info.max) >> torch.randint_like(x, 16)
    return x.sort().values if kind == "sorted" else x
