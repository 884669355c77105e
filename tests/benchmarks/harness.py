"""What a benchmark case is, and how one is checked and measured."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import oxide.runtime as rt
from timing import ROUNDS, Call, Timing, interleave

UNITS = {"TFLOP/s": 1e12, "GFLOP/s": 1e9, "GB/s": 1e9, "G steps/s": 1e9}


class WrongResultError(Exception):
    """A contender's output is not what it should be."""


@dataclass(frozen=True)
class Baseline:
    """A rival, and the least ratio of Oxide's speed to its speed that meets the target."""

    name: str
    call: Call
    target: float | None  # None for one that is only shown, whose failure spares the case.
    expected: torch.Tensor | None = None  # For a yardstick that computes something else.
    allocates: bool = False  # It gives its result, and so is timed without a copy to `out`.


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
    atol: float | torch.Tensor  # For all elements, or for each.
    rtol: float = 0.0
    initial: torch.Tensor | None = None  # What `out` starts as, if the work updates it.
    rounds: int = ROUNDS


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
    target: float | None
    benchmark: str = ""

    @property
    def ratio(self) -> float:
        """The ratio of the medians: above 1 where Oxide is faster."""
        return self.baseline.timing.seconds / self.oxide.timing.seconds

    @property
    def met(self) -> bool | None:
        """Whether the ratio reaches the target, if there is one."""
        return None if self.target is None else self.ratio >= self.target


@dataclass(frozen=True)
class Mean:
    """Oxide against one baseline, over the cases of a benchmark."""

    baseline: str
    comparisons: Sequence[Comparison]
    cases: int  # With those that failed.
    target: float | None

    @property
    def ratio(self) -> float:
        """The geometric mean of the ratios."""
        return statistics.geometric_mean(c.ratio for c in self.comparisons)

    @property
    def met(self) -> bool | None:
        """Whether every case was measured and the mean reaches the target, if there is one."""
        if self.target is None:
            return None
        return len(self.comparisons) == self.cases and self.ratio >= self.target


def means(comparisons: Sequence[Comparison], cases: int, targets: dict[str, float]) -> list[Mean]:
    """The mean against each baseline, whose name is the key of its target."""
    return [
        Mean(name, [c for c in comparisons if c.baseline.name == name], cases, targets.get(name))
        for name in dict.fromkeys(c.baseline.name for c in comparisons)
    ]


def measure(case: Case, on_failure: Callable[[Exception], None]) -> list[Comparison]:
    """Check every contender, then time them together.

    A baseline with no target that fails its check goes to `on_failure`, and is left out.

    Raises WrongResultError if an output is wrong, or if Oxide's bits differ on a rerun.
    """
    baselines = []
    for baseline in case.baselines:
        expected = case.expected if baseline.expected is None else baseline.expected
        call = partial(_copied, case.out, baseline.call) if baseline.allocates else baseline.call
        try:
            _check(case, baseline.name, call, expected)
        except Exception as error:
            if baseline.target is not None:
                raise
            on_failure(error)
        else:
            baselines.append(baseline)
    first_bits = _bits(_check(case, "Oxide", case.oxide, case.expected))

    ours, *theirs = interleave(
        [case.oxide, *(baseline.call for baseline in baselines)], case.rounds
    )

    # Checking again after the timing also catches state that back-to-back calls leave behind.
    if not torch.equal(first_bits, _bits(_check(case, "Oxide", case.oxide, case.expected))):
        raise WrongResultError(f"{case.name}: Oxide gave different bits on a rerun")

    def measurement(name: str, timing: Timing) -> Measurement:
        return Measurement(name, case.work / timing.seconds / UNITS[case.unit], timing)

    oxide = measurement("Oxide", ours)
    return [
        Comparison(case.name, case.unit, oxide, measurement(baseline.name, timing), baseline.target)
        for baseline, timing in zip(baselines, theirs, strict=True)
    ]


def _copied(out: torch.Tensor, call: Call) -> None:
    out.copy_(call())


def _check(case: Case, name: str, call: Call, expected: torch.Tensor) -> torch.Tensor:
    """Run a contender on a poisoned or initial output, check every element, and return a copy."""
    out = case.out
    if case.initial is None:
        out.fill_(float("nan") if out.is_floating_point() else torch.iinfo(out.dtype).max)
    else:
        out.copy_(case.initial)
    call()
    result = out.clone()  # With no wait before it, since the events rely on stream order too.
    rt.synchronize()  # Raises what a kernel raised.

    got, want = result.to(expected.dtype).reshape(-1), expected.reshape(-1)
    atol = case.atol.reshape(-1) if torch.is_tensor(case.atol) else case.atol
    wrong = ~((got - want).abs() <= atol + case.rtol * want.abs())  # So NaN is wrong too.
    if wrong.any():
        first = int(wrong.to(torch.uint8).argmax())
        raise WrongResultError(
            f"{case.name}: {name} has {int(wrong.sum())} of {wrong.numel()} elements wrong; "
            f"element {first} is {got[first].item()}, not {want[first].item()}"
        )
    return result


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
