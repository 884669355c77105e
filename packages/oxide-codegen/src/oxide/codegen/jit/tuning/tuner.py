"""Decides the order in which a call prefers the configurations: from memory, disk or trials."""

import contextlib
import hashlib
import json
import os
import re
import threading
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

import oxide.runtime as rt
from oxide.codegen.jit.tuning import store
from oxide.codegen.jit.tuning.progress import Progress
from oxide.codegen.jit.tuning.results import Trial, Tuning, label
from oxide.codegen.jit.tuning.survey import Survey
from oxide.codegen.jit.tuning.trials import Call, Trials, none_fits, reason
from oxide.runtime.host import ArrayView
from oxide.runtime.scope import CHECKING

_KEPT_CHOICES = 4096

# One tuning at a time, since two would disturb each other's times.
_turns = [threading.RLock()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _turns.insert(0, threading.RLock()))


class Choice(NamedTuple):
    """The configurations that may fit a call, the best first."""

    order: Sequence[int]
    tuning: Tuning | None
    """`None` if they could not be timed."""


class Tuner:
    """The tunings of one kernel, for one signature and device.

    Attributes:
        choices: By `facts`, for the calls that have been seen.
        tunings: By their saved key.
        deciding_leaves: The positions of the leaves that are among the `facts`.
    """

    def __init__(self, call: Call, key: Sequence[str] | None) -> None:
        self.survey = survey = Survey(call.kernel, call.device.target, len(call.leaves))
        self._first_progress: Progress | None = Progress(call.kernel.name)
        for at, config in enumerate(call.configs):
            self._first_progress.step("compiling", at, len(call.configs))
            try:
                survey.add(call.signature(at))
            except Exception as error:
                error.add_note(f"while trying {label(config)}")
                raise
        self._sizes = _size_leaves(call, survey.names, key)
        self._tested = sorted(survey.tested)
        self.deciding_leaves = {*self._sizes, *self._tested}
        self.choices = rt.BoundedCache[Hashable, Choice](_KEPT_CHOICES)
        self.tunings: dict[str, Tuning] = {}
        self._unfit = rt.BoundedCache[Hashable, dict[int, Exception]](_KEPT_CHOICES)

    def facts(self, leaves: list[Any], geometry: Hashable) -> tuple[Hashable, Hashable]:
        """All that a choice depends on: the sizes, and what the preconditions read."""
        sizes = [getattr(leaves[at], "shape", None) or _number(leaves[at]) for at in self._sizes]
        tested = [getattr(leaves[at], "_layout", leaves[at]) for at in self._tested]
        return tuple(sizes), (*tested, geometry)

    def choose(self, call: Call, facts: tuple[Hashable, Hashable]) -> Choice:
        """Raises a trial's fault, or the first configuration's error if none fits."""
        with _turns[0]:
            if (choice := self.choices.get(facts)) is not None:
                return choice
            progress = self._first_progress or Progress(call.kernel.name)
            self._first_progress = None
            trials = Trials(call, self.survey, progress)
            try:
                choice = self._decide(call, facts, trials)
            except MemoryError as error:
                _warn(call, f"its trials need copies of what it writes: {error}")
                choice = self.choices.put(facts, self._untimed(call, trials))
            if choice.tuning is not None:
                progress.finish(label(choice.tuning.best))
            return choice

    def _decide(self, call: Call, facts: tuple[Hashable, Hashable], trials: Trials) -> Choice:
        is_captured, survey = call.is_captured(), self.survey
        if _is_empty(call):
            return self._untimed(call, trials)
        is_sure = facts[1] in self._unfit or not any(one.places for one in survey.preconditions)
        if not is_sure and not is_captured:
            trials.probe()
            is_sure = True
            # A refused launch may be this call's mistake, and leaves its asserts untried.
            if rt.LaunchError not in map(type, trials.unfit.values()):
                self._unfit.put(facts[1], dict(trials.unfit))
        trials.unfit |= self._unfit.get(facts[1], {})
        untimed = self._untimed(call, trials)

        sizes = {survey.names[at]: _bucket(call.leaves[at]) for at in self._sizes}
        key = self._key(call, sizes, untimed.order)
        path = store.path_of(call.kernel.name, key)
        tuning = self.tunings.get(key) or (path and store.load(path, key, call.configs))
        if not tuning:
            if CHECKING.get() or survey.prints:
                return untimed
            if is_captured:
                _warn(call, "nothing can be timed in a capture; launch it once beforehand")
                return untimed
            tuning = self._measure(call, trials, sizes)
            tuning = store.save(path, key, tuning) if path else tuning
        self.tunings[key] = tuning
        choice = Choice([at for at in tuning._ranking() if at in untimed.order], tuning)
        if is_sure:
            self.choices.put(facts, choice)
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
        """Sizes that admit other configurations are tuned apart, or an odd one would slow all."""
        device = call.device
        parts: list[Any] = [self.survey.code, [*map(label, call.configs)], list(fitting), sizes]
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
    """Whether there is a geometry that is not refused, and each such has no threads."""
    found = set()
    for at in range(len(call.configs)):
        with contextlib.suppress(rt.LaunchError):
            found.add(call.launch(at)._geometry.is_empty)
    return found == {True}


def _warn(call: Call, why: str) -> None:
    message = f"kernel {call.kernel.name} takes its first configuration untuned, as {why}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
