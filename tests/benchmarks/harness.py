"""What a benchmark case is, and how one is checked and measured."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

import oxide.runtime as rt
from rotation import L2_MULTIPLE, rotated, sets_needed
from timing import MAX_BATCH, SECONDS, Call, Timing, interleave

DEVICE = "cuda"
UNITS = {"TFLOP/s": 1e12, "GFLOP/s": 1e9, "GB/s": 1e9, "G steps/s": 1e9, "G elements/s": 1e9}
CHECKED_AT_ONCE = 2**25
"""Elements. Whole temporaries in f64 would not fit beside those of the other workers."""


class WrongResultError(Exception):
    """A contender's output is not what it should be."""


@dataclass(frozen=True)
class Baseline:
    """A rival, and the least ratio of Oxide's speed to its speed that meets the target."""

    name: str
    call: Call
    target: float | None  # None for one that is only shown.
    expected: torch.Tensor | None = None  # For a yardstick that computes something else.
    allocates: bool = False  # It gives its result, and so is timed without a copy to `out`.
    tunes: bool = False  # Its first call times its kernels, and so needs the GPU to itself.
    same_bits: bool = False  # Oxide's output must equal its output bit for bit.
    checked: bool = True  # False for a yardstick that does not write `out`.


@dataclass(frozen=True)
class Case:
    """One piece of work. Every contender writes it to `out`, on PyTorch's current stream.

    The function that makes a case is called once for each set of arrays in the rotation.
    """

    name: str
    work: float  # Operations or bytes per call.
    unit: str  # A key of UNITS.
    oxide: Call
    baselines: Sequence[Baseline]
    inputs: Sequence[torch.Tensor]  # What a call reads. Its size decides the number of sets.
    out: torch.Tensor
    # In a higher precision than `out`. Or a function that gives it and `atol`, which is called
    # only for the set that is checked.
    expected: torch.Tensor | Callable[[], tuple[torch.Tensor, float | torch.Tensor]]
    atol: float | torch.Tensor = 0.0  # For all elements, or for each.
    rtol: float = 0.0
    initial: torch.Tensor | None = None  # What `out` starts as, if the work updates it.
    seconds: float = SECONDS
    repeatable: bool = True  # False where float atomics make the bits vary.
    device_only: bool = False  # The GPU's time counts even if a call takes longer to return.
    allocates: bool = False  # Oxide gives its result, and so is timed without a copy to `out`.
    group: str = ""  # The tables report each group apart.


def copy_baseline(nbytes: int, target: float | None) -> Baseline:
    """A kernel that reads and writes `nbytes` in all, as fast as the memory allows."""
    source = torch.rand(nbytes // 8, device=DEVICE)
    out = torch.empty_like(source)
    return Baseline("copy", lambda: torch.neg(source, out=out), target, checked=False)


def compile_case(make_case: Callable[[], Case]) -> None:
    """Run each contender, so that all is compiled and loaded. `measure` reports any failure."""
    case = _with_reference(make_case())
    torch.cuda.empty_cache()  # The reference's temporaries.
    own = Baseline("Oxide", case.oxide, None, allocates=case.allocates)
    for contender in (own, *(baseline for baseline in case.baselines if not baseline.tunes)):
        with contextlib.suppress(WrongResultError):
            _check_baseline(case, contender)


def measure(make_case: Callable[[], Case], on_failure: Callable[[Exception], None]) -> list[dict]:
    """Check every contender, time them together, and give a result for each baseline.

    A baseline that fails its check goes to `on_failure`, and is left out.

    Raises WrongResultError if Oxide's output is wrong, or if its bits differ on a rerun.
    """
    case, kept = _with_reference(make_case()), []
    own = partial(_copied, case.out, case.oxide) if case.allocates else case.oxide
    first_bits = _bits(_check(case, "Oxide", own, case.expected))
    for at, baseline in enumerate(case.baselines):
        try:
            _check_baseline(case, baseline, first_bits)
        except Exception as error:
            on_failure(error)
        else:
            kept.append(at)

    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = sets_needed(sum(x.nbytes for x in case.inputs), case.out.nbytes, l2_bytes)
    # A sample meets no set twice if there are so many, and then L2 is emptied between samples.
    filler = torch.ones(L2_MULTIPLE * l2_bytes // 4 * (count > MAX_BATCH + 1), device=DEVICE)
    count = min(count, MAX_BATCH + 1)
    sets = [case, *(make_case() for _ in range(count - 1))]
    calls = [rotated([each.oxide for each in sets])]
    calls += [rotated([each.baselines[at].call for each in sets]) for at in kept]
    for call in calls:
        for _ in sets:  # A first call on new arrays may prepare something.
            call()
    ours, *theirs = interleave(calls, case.seconds, filler.sum)

    # Checking again after the timing also catches state that back-to-back calls leave behind.
    last_bits = _bits(_check(case, "Oxide", own, case.expected))
    if case.repeatable and not torch.equal(first_bits, last_bits):
        raise WrongResultError(f"{case.name}: Oxide gave different bits on a rerun")
    return [
        _result(case, count, ours, case.baselines[at], timing)
        for at, timing in zip(kept, theirs, strict=True)
    ]


def _with_reference(case: Case) -> Case:
    if not callable(case.expected):
        return case
    expected, atol = case.expected()
    return replace(case, expected=expected, atol=atol)


def _result(case: Case, sets: int, ours: Timing, baseline: Baseline, theirs: Timing) -> dict:
    def side(name: str, timing: Timing) -> dict:
        return {
            "name": name,
            "seconds": timing.seconds,
            "host_seconds": timing.host_seconds,
            "rate": case.work / timing.seconds / UNITS[case.unit],
            "spread": timing.spread,
            "samples": timing.device_samples,
        }

    ratio = theirs.seconds / ours.seconds
    return {
        "case": case.name,
        "group": case.group,
        "unit": case.unit,
        "sets": sets,
        "oxide": side("Oxide", ours),
        "baseline": side(baseline.name, theirs),
        "ratio": ratio,
        "target": baseline.target,
        "met": None if baseline.target is None else ratio >= baseline.target,
        "host_bound": not case.device_only and (ours.host_bound or theirs.host_bound),
    }


def _check_baseline(case: Case, baseline: Baseline, our_bits: torch.Tensor | None = None) -> None:
    if not baseline.checked:
        baseline.call()
        return
    expected = case.expected if baseline.expected is None else baseline.expected
    call = partial(_copied, case.out, baseline.call) if baseline.allocates else baseline.call
    bits = _bits(_check(case, baseline.name, call, expected))
    if baseline.same_bits and our_bits is not None and not torch.equal(bits, our_bits):
        raise WrongResultError(f"{case.name}: Oxide's bits differ from those of {baseline.name}")


def _copied(out: torch.Tensor, call: Call) -> None:
    out.copy_(call())


def _check(case: Case, name: str, call: Call, expected: torch.Tensor) -> torch.Tensor:
    """Run a contender on a poisoned or initial output, check every element, and return a copy."""
    out = case.out
    if case.initial is None:
        has_nan = out.is_floating_point() or out.is_complex()
        out.fill_(float("nan") if has_nan else torch.iinfo(out.dtype).max)
    else:
        out.copy_(case.initial)
    call()
    result = out.clone()  # With no wait before it, since the events rely on stream order too.
    rt.synchronize()  # Raises what a kernel raised.

    flat, expected = result.reshape(-1), expected.reshape(-1)
    atols = case.atol.reshape(-1) if torch.is_tensor(case.atol) else None
    for start in range(0, max(len(flat), len(expected)), CHECKED_AT_ONCE):
        part = slice(start, start + CHECKED_AT_ONCE)
        got, want = flat[part].to(expected.dtype), expected[part]
        atol = case.atol if atols is None else atols[part]
        wrong = ~((got - want).abs() <= atol + case.rtol * want.abs())  # So NaN is wrong too.
        if wrong.any():
            at = int(wrong.to(torch.uint8).argmax())
            raise WrongResultError(
                f"{case.name}: {name}'s element {start + at} of {len(flat)} "
                f"is {got[at].item()}, not {want[at].item()}"
            )
    return result


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
