"""A prebuilt function: it finds the program that takes a call, and keeps that call's plan."""

import contextlib
import contextvars
import operator
import struct
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import KernelImage
from oxide.runtime.arrays.copying import copy
from oxide.runtime.backend import Device
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.bundles.execution import UNUSUAL, Execution, PrebuiltImage, allocate_like
from oxide.runtime.bundles.manifest import StoredFunction
from oxide.runtime.bundles.program import SM_COUNT, Code, Evaluator, Program, case_key
from oxide.runtime.bundles.schedule import FunctionError, Schedule, dense_layout
from oxide.runtime.bundles.selection import (
    Match,
    Matcher,
    best_programs,
    first_loadable,
    format_signatures,
    runnable,
)
from oxide.runtime.bundles.signatures import leaves_of
from oxide.runtime.calls.numbers import converted, in_range, number_type
from oxide.runtime.errors import BundleError, LaunchError
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.launch import device_of
from oxide.runtime.layout import Layout
from oxide.runtime.ordering import multiprocessors
from oxide.runtime.symbolic import TRACER
from oxide.runtime.views import ArrayView

_KEPT_CALLS = 1024
_PLANS_PER_CALL = 8
_BYTE = np.dtype(np.uint8)


class _Call(NamedTuple):
    """What is known of the calls that have one stored signature."""

    nodes: tuple[Any, ...]
    programs: list[Program]


class _Binding(NamedTuple):
    """What a call gives to the variables of a program that takes it."""

    program: Program
    variables: dict[int, Any]
    numbers: dict[int, int]
    """For each variable that is one number argument and nothing else, its leaf."""
    layouts: list[Layout]
    """What the program expects of each array."""


class _Mismatch(NamedTuple):
    leaf: int
    wanted: str


class _Plan:
    """An execution, and what other calls with the same arrays' forms must share to take it."""

    def __init__(
        self, binding: _Binding, evaluator: Evaluator, leaves: Sequence[Any], execution: Execution
    ) -> None:
        header, schedule = binding.program.header, execution.schedule
        self.execution = execution
        self._sm_count = binding.variables[SM_COUNT] if header.is_cooperative else None
        self._program = binding.program
        self._ranges = [
            (at, values) for n, at in binding.numbers.items() if (values := header.ranges[n])
        ]
        self._guards: list[tuple[Callable[[Sequence[Any]], Any], int | str]] = [
            (operator.itemgetter(at), case_key(leaf))
            for at, leaf in enumerate(leaves)
            if type(leaf) is not ArrayView and at not in binding.numbers.values()
        ]
        self._guards += [(evaluator.function(line), key) for line, key in schedule.guards.items()]
        self._numbers = [evaluator.function(line) for line in schedule.numbers]

    def takes_numbers(self, leaves: Sequence[Any]) -> bool:
        for at, values in self._ranges:
            if int(leaves[at]) not in values:
                return False
        guards = self._guards
        return not guards or all(case_key(compute(leaves)) == key for compute, key in guards)

    def takes_device(self, arrays: Sequence[ArrayView], device: Device) -> bool:
        count = self._sm_count
        return count is None or count == _sm_count(self._program, arrays, device)

    def run(self, leaves: Sequence[Any], arrays: list[ArrayView]) -> Any:
        return self.execution.run(arrays, [compute(leaves) for compute in self._numbers])

    def fast_path(
        self, args: Sequence[Any], leaves: Sequence[Any], match: Match[Any]
    ) -> Callable[[Any], Any] | None:
        """A function of the arguments of like calls, if those are just the leaves."""
        if len(args) != len(leaves) or self._sm_count is not None:
            return None
        arrays = [at for at, leaf in enumerate(leaves) if type(leaf) is ArrayView]
        numbers = [(at, type(x)) for at, x in enumerate(args) if at not in arrays]
        if any(number_type(cls) is None for _, cls in numbers) or any(
            leaves[at].owner is not args[at] or getattr(args[at], "requires_grad", False)
            for at in arrays
        ):
            return None

        def run(args: Any) -> Any:
            if not numbers:
                return self.execution.repeat_if_usual(args, [])
            leaves = list(args)
            if any(type(leaves[at]) is not cls for at, cls in numbers):
                return UNUSUAL
            try:
                for at, _ in numbers:
                    in_range(leaves[at])
                for at, _, cls, _ in match.conversions:
                    leaves[at] = converted(cls, leaves[at])
            except OverflowError:
                return UNUSUAL
            if not self.takes_numbers(leaves):
                return UNUSUAL
            values = [compute(leaves) for compute in self._numbers]
            return self.execution.repeat_if_usual([leaves[at] for at in arrays], values)

        return run


@untraced
class BundledFunction:
    """A function of a bundle. Call it as the one that it was built from.

    A call raises `TypeError` unless one of `signatures` takes its arguments, `LaunchError` on a
    device that none of `targets` runs on, and `AliasError` if an array that it writes overlaps
    another argument.
    """

    def __init__(self, stored: StoredFunction, bundle: Any) -> None:
        self.name = stored.reader.kernel
        self._stored, self._reader, self._bundle = stored, stored.reader, bundle
        self.__signature__ = stored.reader.signature
        self._matcher = Matcher(stored, _Call)
        self._plans = BoundedCache[Hashable, tuple[_Plan, ...]](_KEPT_CALLS)
        self._fast_paths = BoundedCache[Hashable, Callable[[Any], Any]](_KEPT_CALLS)
        self._kernels: dict[KernelImage, PrebuiltImage] = {}
        self._arrays: dict[tuple[int, Device, type], ArrayView] = {}

    @property
    def signatures(self) -> tuple[str, ...]:
        """The kinds of argument that it was built for, as text."""
        return format_signatures(self._stored)

    @property
    def targets(self) -> tuple[str, ...]:
        """What it was built for, such as `sm_80` or `cpu:sm_90a`."""
        return tuple(dict.fromkeys(p.target for s in self._stored.signatures for p in s.variants))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Do the function's work, and give its result. New arrays are of the first array's kind."""
        if tracer := TRACER.get():
            tracer.refuse(f"call {self.name}, which is prebuilt", "call its source")
        outline: Any
        try:
            outline = None if kwargs else tuple([getattr(x, "shape", ()) or type(x) for x in args])
            fast_path = self._fast_paths.get(outline)
        except (TypeError, RuntimeError):  # A `shape` is a list, or a nested tensor has none.
            outline = fast_path = None
        if fast_path is not None and (result := fast_path(args)) is not UNUSUAL:
            return result
        _, match, leaves = self._matcher.describe(args, kwargs)
        arrays = [leaf for leaf in leaves if type(leaf) is ArrayView]
        if "torch" in sys.modules and any(array.requires_grad for array in arrays):
            raise RuntimeError(
                f"an argument of {self.name} requires grad, and a bundle records none: detach it, "
                "or use `torch.no_grad()`"
            )
        device = device_of(arrays)
        library: Any = type(arrays and arrays[0].owner)
        key: Hashable = match, device, library, *[array.form for array in arrays]
        known = self._plans.get(key, ())
        for plan in known:
            if plan.takes_numbers(leaves) and plan.takes_device(arrays, device):
                if outline is not None and (fast_path := plan.fast_path(args, leaves, match)):
                    self._fast_paths.put(outline, fast_path)
                return plan.run(leaves, arrays)
        plan = self._plan(match.choice, leaves, arrays, device)
        self._plans.put(key, (plan, *known[: _PLANS_PER_CALL - 1]))
        return plan.run(leaves, arrays)

    def _plan(
        self, call: _Call, leaves: list[Any], arrays: list[ArrayView], device: Device
    ) -> _Plan:
        for at, leaf in enumerate(leaves):
            home = leaf.device if type(leaf) is ArrayView else None
            if home is not None and not home._shares_memory_with(device):
                problem = f"it is on {home}, but another array is on {device}"
                raise self._blame(call, at, LaunchError(problem))
        binding = self._bind(call, leaves, device)
        try:
            with _blaming(binding.program):
                return self._follow(binding, leaves, arrays, device)
        except FunctionError as raised:
            raise raised.args[0] from None

    def _follow(
        self, binding: _Binding, leaves: list[Any], arrays: list[ArrayView], device: Device
    ) -> _Plan:
        program = binding.program
        binding.variables[SM_COUNT] = _sm_count(program, arrays, device)
        evaluator = Evaluator(program, binding.variables, binding.numbers)
        sizes = [len(snapshot.data) for snapshot in self._stored.arrays]
        choose = partial(self._kernel, device)
        schedule = Schedule(evaluator, program.header.root, binding.layouts, sizes, choose)
        execution = Execution(self.name, schedule, arrays, device, self._stored_array)
        return _Plan(binding, evaluator, leaves, execution)

    def _bind(self, call: _Call, leaves: list[Any], device: Device) -> _Binding:
        """Find the first signature whose ranges hold the call's lengths."""
        mismatches = []
        for program in best_programs(call.programs, device, self.name):
            with _blaming(program):
                found = _bound(program, leaves)
            if isinstance(found, _Binding):
                return found
            mismatches.append(found)
        leaf = max(each.leaf for each in mismatches)
        wanted = " or ".join(dict.fromkeys(m.wanted for m in mismatches if m.leaf == leaf))
        given = f"shape {leaves[leaf].shape}" if type(leaves[leaf]) is ArrayView else leaves[leaf]
        raise self._blame(call, leaf, TypeError(f"the bundle was built for {wanted}; got {given}"))

    def _blame(self, call: _Call, leaf: int, error: Exception) -> Exception:
        owners = [at for at, node in enumerate(call.nodes) for _ in leaves_of([node])]
        return self._reader.blame(owners[leaf], error)

    def _kernel(self, device: Device, formats: Sequence[Code]) -> PrebuiltImage:
        image = first_loadable(runnable(formats, device), device).image
        return self._kernels.get(image) or self._kernels.setdefault(image, PrebuiltImage(image))

    def _stored_array(self, at: int, device: Device, like: ArrayView | None) -> ArrayView:
        """In the library of the call's arrays, since a fast path takes those of only one."""

        def upload(data: bytes) -> ArrayView:
            array = allocate_like(like, device, (len(data),), _BYTE)
            copy(array, np.frombuffer(data, _BYTE))
            return array

        if (key := (at, device, type(like and like.owner))) not in self._arrays:
            # In an empty context, outside any stream or capture of the first call.
            self._arrays[key] = contextvars.Context().run(upload, self._stored.arrays[at].data)
        return self._arrays[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._bundle, self.name)

    def __repr__(self) -> str:
        parameters = ", ".join(self._reader.signature.parameters)
        return f"<prebuilt function {self.name}({parameters}) for {', '.join(self.targets)}>"


@contextlib.contextmanager
def _blaming(program: Program) -> Iterator[None]:
    """Entries that are each well formed may still not fit together."""
    try:
        yield
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
        struct.error,
    ) as error:
        raise BundleError(f"the program {program.name} cannot be followed: {error!r}") from None


def _sm_count(program: Program, arrays: Sequence[ArrayView], device: Device) -> int:
    """A plan for fewer multiprocessors than there are is right too."""
    header = program.header
    counts: Any = header.ranges[SM_COUNT]
    count = multiprocessors(*arrays, device=device) if header.is_cooperative else device.sm_count
    return int(min(max(count, counts[0]), counts[-1]))


def _bound(program: Program, leaves: Sequence[Any]) -> _Binding | _Mismatch:
    ranges, binding = program.header.ranges, _Binding(program, {}, {}, [])

    def unmet(line: int, value: Any, leaf: int | None) -> str | None:
        """Bind a length, or the number that is `leaf`. If it does not suit, say what would."""
        kind, (field,) = program.get(line, ("constant", "variable"))
        if kind == "constant":
            return None if case_key(value) == case_key(field) else str(field)
        if (values := ranges[field]) is not None and int(value) not in values:
            return str(values)
        if field in binding.variables:
            binding.numbers.pop(field, None)
            earlier = binding.variables[field]
            return (
                None if value == earlier else f"{earlier} (an earlier length of the same {values})"
            )
        binding.variables[field] = value
        if leaf is not None:
            binding.numbers[field] = leaf
        return None

    for at, (leaf, wanted) in enumerate(zip(leaves, program.header.leaves, strict=True)):
        if type(leaf) is not ArrayView:
            if found := unmet(wanted, leaf, at):
                return _Mismatch(at, found)
            continue
        lines, order = wanted
        for axis, (line, length) in enumerate(zip(lines, leaf.shape, strict=True)):
            if found := unmet(line, length, None):
                return _Mismatch(at, f"{found} along axis {axis}")
        binding.layouts.append(dense_layout(leaf.dtype, leaf.shape, order))
    return binding
