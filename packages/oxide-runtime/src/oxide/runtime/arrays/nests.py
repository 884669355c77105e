"""Finding and replacing the arrays in a nest of dataclasses, tuples, lists and dicts."""

import copy
import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def rebuilt(value: Any, replace: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """Return a nest of the same classes, in which each leaf has gone through `replace`.

    No `__init__` or `__post_init__` runs, since it may expect the original kind of array.

    Raises:
        ValueError: The nest contains itself.
    """
    if id(value) in within:
        raise ValueError(f"the {type(value).__name__} contains itself")

    def part(inner: Any) -> Any:
        return rebuilt(inner, replace, (*within, id(value)))

    if isinstance(value, tuple):
        parts = [part(inner) for inner in value]
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        if hasattr(value, "n_sequence_fields"):  # Defined in C, as the result of `torch.max` is.
            return type(value)(parts)
        return tuple.__new__(type(value), parts)
    if isinstance(value, list | dict):
        twin = copy.copy(value)
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = part(inner)
        return twin
    if isinstance(value, SimpleNamespace):
        names = [*vars(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        declared = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names = [*dict.fromkeys([*declared, *getattr(value, "__dict__", ())])]
    else:
        return replace(value)
    record = copy.copy(value)
    for name in names:
        object.__setattr__(record, name, part(getattr(value, name)))
    return record
