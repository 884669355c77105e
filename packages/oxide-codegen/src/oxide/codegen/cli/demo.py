"""`oxide demo`: a user's kernel and the library's three, each checked against NumPy."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console

import oxide.lang as ox
import oxide.runtime as rt


class Example(NamedTuple):
    name: str
    result: Any
    expected: Any
    tolerance: float
    """The largest error allowed, as a share of the largest expected value."""


@ox.kernel
def apply(f: Callable[[Any], Any], x: ox.Array, out: ox.Disjoint) -> None:
    i = ox.index()
    if i < len(out):
        out[i] = f(x[i])


def _examples(ok: Any) -> Iterator[Example]:
    random = np.random.default_rng(0)
    x = random.random(300_000, np.float32)
    exact, factor, scaled = x.astype(np.float64), 2.5, np.empty_like(x)
    apply.over(len(x))(lambda v: v * factor, x, scaled)
    yield Example("a kernel with a closure", scaled, exact * factor, 2**-23)

    a, b = (random.standard_normal(shape).astype(ox.bf16) for shape in ((200, 136), (136, 520)))
    yield Example("ok.matmul, bf16", ok.matmul(a, b), a.astype(float) @ b.astype(float), 2**-8)
    yield Example("ok.sum, f32", ok.sum(x), exact.sum(), 1e-6)
    yield Example("ok.cumsum, f32", ok.cumsum(x), exact.cumsum(), 1e-6)


def run(device_name: str | None) -> int:
    """Print a line for each example. Returns 0 if all were right."""
    console = Console(highlight=False, soft_wrap=True)
    try:
        ok = importlib.import_module("oxide.kernels")
    except ModuleNotFoundError as missing:
        raise rt.OxideError(f"the demo needs the oxide-kernels package: {missing}") from None
    device = rt.default_device() if device_name is None else rt.device(device_name)
    console.print(f"Device: {device}, {device.name} ({device.arch})", markup=False)
    failures = 0
    with rt.Stream(device):
        for name, result, expected, tolerance in _examples(ok):
            error = np.max(np.abs(np.asarray(result, float) - expected)) / np.max(np.abs(expected))
            is_right = error <= tolerance
            failures += not is_right
            verdict = "[green]matches NumPy[/]" if is_right else "[red]DIFFERS from NumPy[/]"
            console.print(f"  {name:<24} {verdict} (relative error {error:.1e})")
    return int(failures > 0)
