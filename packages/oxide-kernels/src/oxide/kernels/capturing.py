"""What a user's function brings into a call: code, numbers, and arrays beside the call's own."""

from collections.abc import Hashable
from typing import Any

import oxide.lang as ox


def take_in(custom: tuple[Any, ...], arrays: list[Any]) -> tuple[Hashable, list[Any]]:
    """A key for `custom`, or `None` if it has none, and the arrays that it captures.

    Those that `arrays` lacks are appended to it. The key says which of `arrays` each one is.
    """
    try:
        key, captured = ox.fingerprint(custom)
    except TypeError:  # The plan or the launch says what is wrong.
        return None, []
    places = []
    for array in captured:
        for place, known in enumerate(arrays):
            if known is array:
                places.append(place)
                break
        else:
            places.append(len(arrays))
            arrays.append(array)
    return (key, *places), captured
