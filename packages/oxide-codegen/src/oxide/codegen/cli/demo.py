"""`oxide demo`: runs a sample kernel and three library calls, and checks each against NumPy."""

import argparse
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import oxide.runtime as rt
from oxide.codegen.cli import cache
from oxide.codegen.cli.parsing import Commands, add_parser

_DESCRIPTION = """\
Compile and run a kernel with a closure, and the library's matmul, sum and
cumsum, and compare each result with NumPy's. No GPU is needed."""
_EPILOG = "The exit status is 1 if a result is wrong, or the device cannot be used."


class _Example(NamedTuple):
    name: str
    compute: Callable[[], Any]
    expected: Any
    tolerance: float
    """The largest error allowed, as a share of the largest expected value."""


def add_command(commands: Commands) -> argparse.ArgumentParser:
    summary = "run four kernels, and check each against NumPy"
    parser = add_parser(commands, "demo", summary, _DESCRIPTION, _EPILOG)
    parser.add_argument(
        "--device", help="such as cuda:0 or cpu; by default OXIDE_DEVICE, the first GPU, or cpu"
    )
    return parser


def run(options: argparse.Namespace) -> int:
    """Print a line for each example. Returns 0 if all were right."""
    from oxide.codegen.console import Output, progress

    output = Output()
    # Reject a bad cache setting here, or the first launch would end in a traceback.
    cache.settings()
    device = rt.default_device() if options.device is None else rt.device(options.device)
    examples, failures = _examples(), 0
    model = f"{device.name}, {device.arch}" if device.is_gpu else device.name
    output.print(f"Device: {device} ({model})", markup=False)
    for name, compute, expected, tolerance in examples:
        with rt.Stream(device), progress(f"compiling and running {name}"):
            result = np.asarray(compute(), float)
        error = np.max(np.abs(result - expected)) / np.max(np.abs(expected))
        is_right = error <= tolerance
        failures += not is_right
        verdict = "[green]matches NumPy[/]" if is_right else "[red]DIFFERS from NumPy[/]"
        output.print(f"  {name:<24} {verdict} (relative error {error:.1e})")
    return int(failures > 0)


def _examples() -> list[_Example]:
    from oxide.codegen.cli.sample_kernel import apply
    from oxide.lang import bf16

    try:
        ok = importlib.import_module("oxide.kernels")
    except ModuleNotFoundError as missing:
        raise rt.OxideError(f"the demo needs the oxide-kernels package: {missing}") from None
    random = np.random.default_rng(0)
    x = random.random(300_000, np.float32)
    a, b = (random.standard_normal(shape).astype(bf16) for shape in ((200, 136), (136, 520)))
    exact, factor, product = x.astype(np.float64), 2.5, a.astype(float) @ b.astype(float)

    def scaled() -> Any:
        out = np.empty_like(x)
        apply.over(len(x))(lambda v: v * factor, x, out)
        return out

    return [
        _Example("a kernel with a closure", scaled, exact * factor, 2**-23),
        _Example("ok.matmul, bf16", lambda: ok.matmul(a, b), product, 2**-8),
        _Example("ok.sum, f32", lambda: ok.sum(x), exact.sum(), 1e-6),
        _Example("ok.cumsum, f32", lambda: ok.cumsum(x), exact.cumsum(), 1e-6),
    ]
