"""Recognises a call like an earlier one without describing it, to save the host's time."""

from collections.abc import Sequence
from enum import Enum
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from oxide.codegen.jit.tuning.tuner import Choice, Tuner
from oxide.runtime import view
from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.signature import Fixed

_KEPT_CALLS = 4096
# Equal values of one of these types cannot be told apart, as 0.0 and -0.0 can.
_CONSTANTS = (int, str, NoneType, type, Enum, np.dtype)


class _Pattern(NamedTuple):
    """The calls whose arguments have one sequence of types."""

    arrays: tuple[int, ...]
    exact: tuple[int, ...]
    """The constants, and the numbers whose values matter."""
    calls: dict[tuple[Any, ...], tuple[Tuner, Choice]]

    def key(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return *[view(values[at]).form for at in self.arrays], *[values[at] for at in self.exact]


class Recall:
    """The choices for calls whose arguments are device arrays, numbers and simple constants."""

    def __init__(self) -> None:
        self._patterns: dict[tuple[type, ...], _Pattern] = {}

    def find(self, values: Sequence[Any]) -> Choice | None:
        """The choice that a like call got, if its code is still current."""
        pattern = self._patterns.get(tuple(map(type, values)))
        found = pattern and pattern.calls.get(pattern.key(values))
        return found[1] if found and found[0].survey.guards.hold() else None

    def learn(
        self, values: Sequence[Any], nodes: Sequence[Any], tuner: Tuner, made: Choice
    ) -> None:
        """Remember a call, if it is of that simple kind. `nodes` start with those of `values`."""
        arrays, exact, leaf = [], [], 0
        for at, (value, node) in enumerate(zip(values, nodes, strict=False)):
            if type(node) is ArraySpec and view(value).device is not None:
                arrays.append(at)
            elif type(node) is Fixed and isinstance(value, _CONSTANTS):
                exact.append(at)
            elif not (isinstance(node, type) and isinstance(value, int | float | np.number)):
                return
            elif tuner.depends_on(leaf):
                exact.append(at)
            leaf += type(node) is not Fixed
        if not arrays or tuner.survey.reads_geometry:
            return
        types = tuple(map(type, values))
        pattern = self._patterns.get(types, _Pattern(tuple(arrays), (), {}))
        if not set(exact) <= set(pattern.exact) or len(pattern.calls) >= _KEPT_CALLS:
            pattern = _Pattern(pattern.arrays, tuple({*exact, *pattern.exact}), {})
        pattern.calls[pattern.key(values)] = tuner, made
        self._patterns[types] = pattern
