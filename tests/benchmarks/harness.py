"""What a benchmark case is, and how one is checked and measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import oxide.runtime as rt
from timing import Call, Timing, interleave

UNITS = {"TFLOP/s": 1e12, "GB/s": 1e9}


class WrongResultError(Exception):
    """A contender's output is not what it should be."""


@dataclass(frozen=True)
class Baseline:
    """A rival, and the least ratio of Oxide's speed to its speed that meets the target."""

    name: str
    call: Call
    target: float
    expected: torch.Tensor | None = None  # For a yardstick that computes something else.


@dataclass(frozen=True)
class Case:
    """One piece of work. Every contender writes it to `out`, on PyTorch's current stream."""

    name: str
    work: float  # Operations or bytes per call.
    unit: str  # A key of UNITS.
    oxide: Call
    baselines: Sequence[Baseline]
    out: torch.Tensor
    expected: torch.Tensor  # In a higher precision than `out`.
    atol: float
    rtol: float = 0.0


@dataclass(frozen=True)
class Measurement:
    """One contender's speed, with its rate in the case's unit."""

    name: str
    rate: float
    timing: Timing


@dataclass(frozen=True)
class Comparison:
    """Oxide against one baseline."""

    case: str
    unit: str
    oxide: Measurement
    baseline: Measurement
    target: float

    @property
    def ratio(self) -> float:
        """The ratio of the medians: above 1 where Oxide is faster."""
        return self.baseline.timing.seconds / self.oxide.timing.seconds

    @property
    def met(self) -> bool:
        """Whether the ratio reaches the target."""
        return self.ratio >= self.target


def measure(case: Case) -> list[Comparison]:
    """Check every contender, then time them together.

    Raises WrongResultError if an output is wrong, or if Oxide's bits differ on a rerun.
    """
    for baseline in case.baselines:
        expected = case.expected if baseline.expected is None else baseline.expected
        _check(case, baseline.name, baseline.call, expected)
    first_bits = _bits(_check(case, "Oxide", case.oxide, case.expected))

    ours, *theirs = interleave([case.oxide, *(baseline.call for baseline in case.baselines)])

    # Checking again after the timing also catches state that back-to-back calls leave behind.
    if not torch.equal(first_bits, _bits(_check(case, "Oxide", case.oxide, case.expected))):
        raise WrongResultError(f"{case.name}: Oxide gave different bits on a rerun")

    def measurement(name: str, timing: Timing) -> Measurement:
        return Measurement(name, case.work / timing.seconds / UNITS[case.unit], timing)

    oxide = measurement("Oxide", ours)
    return [
        Comparison(case.name, case.unit, oxide, measurement(baseline.name, timing), baseline.target)
        for baseline, timing in zip(case.baselines, theirs, strict=True)
    ]


def _check(case: Case, name: str, call: Call, expected: torch.Tensor) -> torch.Tensor:
    """Run a contender on a poisoned output, check every element, and return a copy."""
    out = case.out
    out.fill_(float("nan") if out.is_floating_point() else torch.iinfo(out.dtype).max)
    call()
    result = out.clone()  # With no wait before it, since the events rely on stream order too.
    rt.synchronize()  # Raises what a kernel raised.

    got, want = result.to(expected.dtype).reshape(-1), expected.reshape(-1)
    wrong = ~torch.isclose(got, want, rtol=case.rtol, atol=case.atol)
    if wrong.any():
        first = int(wrong.to(torch.uint8).argmax())
        raise WrongResultError(
            f"{case.name}: {name} has {int(wrong.sum())} of {wrong.numel()} elements wrong; "
            f"element {first} is {got[first].item()}, not {want[first].item()}"
        )
    return result


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
