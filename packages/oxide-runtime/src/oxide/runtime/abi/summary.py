"""The text of a long array, made from only the elements that NumPy would show of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def array_text(shown: NDArray[Any], shape: Sequence[int], **options: Any) -> str:
    """Return `np.array2string(array, **options)` for an array of `shape`.

    Along each axis, `shown` has either all of its elements, or equally many from each end.
    """
    cut = [axis for axis, length in enumerate(shape) if shown.shape[axis] < length]
    if not cut:
        return np.array2string(shown, threshold=max(shown.size, _threshold()), **options)
    edge = shown.shape[cut[0]] // 2
    for axis in cut:  # NumPy puts its ellipsis in place of this repeated element.
        shown = shown.take([*range(edge + 1), *range(edge, 2 * edge)], axis)
    threshold = min(shown.size - 1, _threshold())
    return np.array2string(shown, threshold=threshold, edgeitems=edge, **options)


def _threshold() -> int:
    """An array in a field of a record is still shortened by the user's setting."""
    return int(np.get_printoptions()["threshold"])
