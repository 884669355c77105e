"""Ranks the configurations for a call: from memory, from disk, or by trials on scratch arrays."""

import contextlib
import hashlib
import json
import os
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import oxide.runtime as rt
from oxide.codegen.jit.dispatcher import Kernel
from oxide.codegen.jit.tuning import timing
from oxide.codegen.jit.tuning.analysis import ConfigAnalysis
from oxide.codegen.jit.tuning.results import Trial, Tuning, label, load, path_of, save
from oxide.codegen.jit.tuning.scratch import OnScratch, Scratch, is_on
from oxide.codegen.jit.tuning.timing import Progress
from oxide.runtime.backend import Queue
from oxide.runtime.host import ArrayView
from oxide.runtime.ordering import choose_queue, in_order
from oxide.runtime.scope import LAUNCH_MODE, capturing


class Call(NamedTuple):
    """One launch of a tuned kernel, before its configuration has been chosen."""

    kernel: Kernel
    configs: Sequence[Mapping[str, Any]]
    leaves: list[Any]
    device: rt.Device
    stream: Any
    signature: Callable[[int], Any]
    launch: Callable[[int], rt.Launch]
    """Gives the launch under the configuration with that number. Raises `LaunchError`."""

    def queue(self) -> Any:
        """The stream that the launch would run on."""
        uses = [(leaf, False) for leaf in self.leaves if type(leaf) is ArrayView]
        return choose_queue(self.device, uses, self.stream)

    def is_captured(self) -> bool:
        """Whether Oxide or another library is recording a graph, so that nothing would run."""
        return bool(capturing() or self.queue().is_capturing())


class Trials:
    """Trial launches for one call. A kernel's fault is raised; a misfit's error goes in `unfit`."""

    def __init__(self, call: Call, analysis: ConfigAnalysis, progress: Progress) -> None:
        self._call, self._analysis, self._progress = call, analysis, progress
        self.unfit = dict(analysis.unfit)

    def probe(self) -> None:
        """Launch each configuration that has preconditions once, to learn whether they hold."""
        conditional = [at for at, one in enumerate(self._analysis.preconditions) if one.places]
        if conditional:
            with self._on_own_stream() as (scratch, stream):
                self._try(conditional, scratch, stream)

    def measure(self) -> dict[int, float]:
        """The seconds of each configuration that fits."""
        with self._on_own_stream() as (scratch, stream):
            launches = self._try(range(len(self._call.configs)), scratch, stream)
            restore = scratch.restore if scratch.needs_restoring else None
            return timing.compare(launches, restore, self._progress) if launches else {}

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[tuple[Scratch, rt.Stream]]:
        """Use a new stream, so that a fault of the caller's work is not blamed on a trial."""
        call, analysis = self._call, self._analysis
        leaves = [*call.leaves, *analysis.named_arrays]
        uses = [(leaf, False) for leaf in leaves if is_on(leaf, call.device)]
        in_order(call.queue(), uses, Queue.synchronize)
        read = analysis.read.union(range(len(call.leaves), len(leaves)))
        with rt.Stream(call.device) as stream, timing.unprofiled():
            try:
                yield Scratch(leaves, analysis.written, read, call.device), stream
            except BaseException:
                with contextlib.suppress(Exception):  # Drop any second fault with the stream.
                    stream.synchronize()
                raise
            stream.synchronize()

    def _try(
        self, numbers: Sequence[int], scratch: Scratch, stream: rt.Stream
    ) -> dict[int, timing.Work]:
        call, launches = self._call, dict[int, timing.Work]()
        kernel = OnScratch(call.kernel, scratch)
        for done, at in enumerate(numbers):
            if at in self.unfit:
                continue
            self._progress.step("trying", done, len(numbers))
            try:
                launch = rt.Launch(kernel, call.launch(at)._geometry, stream, call.device)
                run = partial(launch, (call.signature(at), call.leaves))
                scratch.restore()
                run()
                stream.synchronize()
            except Exception as error:
                if not self._is_misfit(at, error):
                    error.add_note(f"while trying {label(call.configs[at])}")
                    raise
                self.unfit[at] = error.with_traceback(None)
            else:
                launches[at] = run
        return launches

    def _is_misfit(self, at: int, error: Exception) -> bool:
        if isinstance(error, AssertionError):
            return self._analysis.preconditions[at].is_failure(error)
        return type(error) is rt.LaunchError


def reason(error: Exception) -> str:
    """Why a configuration was skipped, in one line."""
    return str(error).partition("\n")[0]


def none_fits(configs: Sequence[Mapping[str, Any]], errors: Mapping[int, Exception]) -> Exception:
    """The first configuration's error, with a note of them all."""
    first = errors[min(errors)]
    error = type(first)(*first.args)  # A copy: the cached original would collect notes.
    lines = [f"  {label(configs[at])}: {reason(errors[at])}" for at in sorted(errors)]
    error.add_note("\n".join(["no configuration fits:", *lines]))
    return error


_KEPT_CHOICES = 4096

# One tuning at a time, since two would disturb each other's times. A forked child gets a new lock.
_tuning_lock = [threading.RLock()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _tuning_lock.insert(0, threading.RLock()))


class Choice(NamedTuple):
    """The configurations that may fit a call, the best first."""

    order: Sequence[int]
    tuning: Tuning | None
    """`None` if they could not be timed."""


class Tuner:
    """The tunings of one kernel, for one signature and device.

    Attributes:
        choices: By `choice_key`, for the calls that have been seen.
        tunings: By their saved key.
        deciding_leaves: The positions of the leaves that are in the `choice_key`.
    """

    def __init__(self, call: Call, key: Sequence[str] | None) -> None:
        self.analysis = analysis = ConfigAnalysis(call.kernel, call.device.target, call.leaves)
        self._first_progress: Progress | None = Progress(call.kernel.name)
        for at, config in enumerate(call.configs):
            self._first_progress.step("compiling", at, len(call.configs))
            try:
                analysis.add(call.signature(at))
            except Exception as error:
                error.add_note(f"while trying {label(config)}")
                raise
        self._sizes = _size_leaves(call, analysis.names, key)
        self._tested = sorted(analysis.tested)
        self.deciding_leaves = {*self._sizes, *self._tested}
        self.choices = rt.BoundedCache[Hashable, Choice](_KEPT_CHOICES)
        self.tunings: dict[str, Tuning] = {}
        self._unfit = rt.BoundedCache[Hashable, dict[int, Exception]](_KEPT_CHOICES)

    def choice_key(self, leaves: list[Any], geometry: Hashable) -> tuple[Hashable, Hashable]:
        """All that a choice depends on: the sizes, and the values that the preconditions read."""
        sizes = [getattr(leaves[at], "shape", None) or _number(leaves[at]) for at in self._sizes]
        tested = [getattr(leaves[at], "_layout", leaves[at]) for at in self._tested]
        return tuple(sizes), (*tested, geometry)

    def choose(self, call: Call, choice_key: tuple[Hashable, Hashable]) -> Choice:
        """Raises a trial's fault, or the first configuration's error if none fits."""
        with _tuning_lock[0]:
            if (choice := self.choices.get(choice_key)) is not None:
                return choice
            progress = self._first_progress or Progress(call.kernel.name)
            self._first_progress = None
            trials = Trials(call, self.analysis, progress)
            try:
                choice = self._decide(call, choice_key, trials)
            except MemoryError as error:
                _warn(call, f"its trials need copies of what it writes: {error}")
                choice = self.choices.put(choice_key, self._untimed(call, trials))
            if choice.tuning is not None:
                progress.finish(label(choice.tuning.best))
            return choice

    def _decide(self, call: Call, choice_key: tuple[Hashable, Hashable], trials: Trials) -> Choice:
        is_captured, analysis = call.is_captured(), self.analysis
        if _is_empty(call):
            return self._untimed(call, trials)
        is_final = choice_key[1] in self._unfit or not any(
            one.places for one in analysis.preconditions
        )
        if not is_final and not is_captured:
            trials.probe()
            is_final = True
            # A refused launch never ran its asserts, and may be this call's own mistake.
            if rt.LaunchError not in map(type, trials.unfit.values()):
                self._unfit.put(choice_key[1], dict(trials.unfit))
        trials.unfit |= self._unfit.get(choice_key[1], {})
        untimed = self._untimed(call, trials)

        sizes = {analysis.names[at]: _bucket(call.leaves[at]) for at in self._sizes}
        key = self._key(call, sizes, untimed.order)
        path = path_of(call.kernel.name, key)
        tuning = self.tunings.get(key) or (path and load(path, key, call.configs))
        if not tuning:
            if LAUNCH_MODE.get() or analysis.prints:
                return untimed
            if is_captured:
                _warn(call, "nothing can be timed in a capture; launch it once beforehand")
                return untimed
            tuning = self._measure(call, trials, sizes)
            tuning = save(path, key, tuning) if path else tuning
        self.tunings[key] = tuning
        choice = Choice([at for at in tuning._ranking() if at in untimed.order], tuning)
        if is_final:
            self.choices.put(choice_key, choice)
        return choice

    def _untimed(self, call: Call, trials: Trials) -> Choice:
        if len(trials.unfit) == len(call.configs):
            raise none_fits(call.configs, trials.unfit)
        return Choice([at for at in range(len(call.configs)) if at not in trials.unfit], None)

    def _measure(self, call: Call, trials: Trials, sizes: dict[str, tuple[int, ...]]) -> Tuning:
        if not (seconds := trials.measure()):
            raise none_fits(call.configs, trials.unfit)
        results = tuple(
            Trial(config, seconds.get(at), None if at in seconds else reason(trials.unfit[at]))
            for at, config in enumerate(call.configs)
        )
        return Tuning(call.kernel.name, call.device.name, sizes, results)

    def _key(self, call: Call, sizes: dict[str, tuple[int, ...]], fitting: Sequence[int]) -> str:
        """The saved key. It includes which configurations fit, so that an odd size, which rules
        some out, does not slow the other sizes in its bucket."""
        device = call.device
        parts: list[Any] = [self.analysis.code, [*map(label, call.configs)], list(fitting), sizes]
        parts += [device.name, device.target, device.sm_count]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _size_leaves(call: Call, names: Sequence[str], key: Sequence[str] | None) -> list[int]:
    """By default the arrays; else the arrays and integers in the arguments that `key` names."""
    found = []
    for at, (name, leaf) in enumerate(zip(names, call.leaves, strict=True)):
        is_array = type(leaf) is ArrayView
        if key is not None and re.split(r"[.\[]", name)[0] not in key:
            continue
        if (is_array and leaf.ndim) or (key is not None and isinstance(leaf, int | np.integer)):
            found.append(at)
        elif key is not None and name in key and not is_array:
            raise TypeError(
                f"`{name}` is in the key of kernel {call.kernel.name}, so it must be an array or"
                f" an integer, not {type(leaf).__name__}"
            )
    return found


def _number(leaf: Any) -> tuple[int]:
    return (int(leaf),)


def _bucket(leaf: Any) -> tuple[int, ...]:
    lengths = leaf.shape if type(leaf) is ArrayView else _number(leaf)
    return tuple(1 << (n - 1).bit_length() if n > 0 else 0 for n in lengths)


def _is_empty(call: Call) -> bool:
    """Whether some configuration has a valid geometry, and all valid ones have no threads."""
    found = set()
    for at in range(len(call.configs)):
        with contextlib.suppress(rt.LaunchError):
            found.add(call.launch(at)._geometry.is_empty)
    return found == {True}


def _warn(call: Call, why: str) -> None:
    message = f"kernel {call.kernel.name} takes its first configuration untuned, as {why}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
