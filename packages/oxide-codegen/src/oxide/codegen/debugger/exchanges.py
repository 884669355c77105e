"""The numbers in a value that threads exchange, each in the one type that the compiler chose.

In `x[i] if i < n else 0`, some threads have an `int` and the others an f32. A shuffle moves bits,
so they must agree.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oxide.codegen.debugger.arrays import new_object
from oxide.codegen.debugger.launch import Launch
from oxide.codegen.debugger.survey import Types
from oxide.codegen.frontend.kinds import Kind, kind_of
from oxide.runtime.abi.signature import record_fields


class _Parts(dict[str, Any]):
    """What the parts of a complex number or a time were mapped to, if those are no numbers."""


def map_numbers(launch: Launch, function: Callable[..., Any], *structures: Any) -> Any:
    site, earlier = launch.visit()
    classes = [kind.python_type for kind in _kinds(structures[0])]
    if site.types:
        turn = earlier % len(site.types)
        copies = (*site.types[turn:], *site.types[:turn])
        if (types := next((each for each in copies if _allows(each, classes)), None)) is not None:
            classes = [cls for cls, _ in types]
    return _mapped(function, structures, iter(classes))


def _allows(types: Types, classes: Sequence[type]) -> bool:
    pairs = zip(types, classes, strict=False)
    return len(types) == len(classes) and all(cls in cases for (_, cases), cls in pairs)


def _parts(value: Any) -> dict[Any, Any] | None:
    if type(value) is tuple:
        return dict(enumerate(value))
    if isinstance(value, np.ndarray):
        return dict(enumerate(value[at] for at in np.ndindex(value.shape)))
    return value if type(value) is _Parts else (record := record_fields(value)) and record[1]


def _kinds(value: Any) -> Iterator[Kind]:
    if kind := kind_of(value):
        yield kind
    else:
        for part in (_parts(value) or {}).values():
            yield from _kinds(part)


def _mapped(
    function: Callable[..., Any], structures: Sequence[Any], classes: Iterator[type]
) -> Any:
    first = structures[0]
    if kind_of(first):
        return function(next(classes)(first), *structures[1:])
    if (names := _parts(first)) is None:
        return first
    nests = [_parts(structure) or {} for structure in structures]
    parts = {name: _mapped(function, [nest[name] for nest in nests], classes) for name in names}
    if isinstance(first, np.ndarray):
        results = tuple(parts.values())
        are_numbers = all(isinstance(one, np.generic | int | float | complex) for one in results)
        return np.array(results).reshape(first.shape) if are_numbers else results
    if isinstance(first, complex | np.generic) and not all(map(kind_of, parts.values())):
        return _Parts(parts)
    return new_object(type(first), parts)
