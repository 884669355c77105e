"""Runs a launch compiled and interpreted, and compares what it leaves."""

import contextlib
import copy

import numpy as np
import pytest

import oxide.runtime as rt


def on_cpu(kernel, grid=1, block=1, **options):
    """A GPU's `math` and its order of atomics may differ from the CPU device's."""
    return kernel.configure(grid, block, device="cpu", **options)


def agree(launch, *args):
    """Both leave the same bits in every array, but for a NaN's. Gives the interpreter's arrays."""
    compiled, interpreted = copy.deepcopy(args), copy.deepcopy(args)
    launch(*compiled)
    with rt.debug():
        launch(*interpreted)
    for actual, expected in zip(interpreted, compiled, strict=True):
        if isinstance(expected, np.ndarray):
            assert repr(actual.tolist()) == repr(expected.tolist())
    return interpreted


def raise_alike(cls, launch, *args):
    """Gives the text of the compiled kernel's exception, and then the interpreter's."""
    texts = []
    for mode in (contextlib.nullcontext, rt.debug):
        with pytest.raises(cls) as caught, mode():
            launch(*copy.deepcopy(args))
        assert caught.type.__name__ == cls.__name__
        texts.append(str(caught.value))
    return texts
