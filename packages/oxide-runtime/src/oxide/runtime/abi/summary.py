"""The text of a long array, made from only the elements that NumPy would show of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def array_text(
    shown: NDArray[Any], shape: tuple[int, ...], show: Callable[[NDArray[Any]], str]
) -> str:
    """Return what `show`, such as `str`, gives for an array of `shape`.

    Along each axis, `shown` has either all of its elements, or equally many from each end.
    """
    cut = [axis for axis, length in enumerate(shape) if shown.shape[axis] < length]
    if not cut:
        return show(shown)
    edge = shown.shape[cut[0]] // 2
    for axis in cut:  # NumPy puts its ellipsis in place of this repeated element.
        shown = shown.take([*range(edge + 1), *range(edge, 2 * edge)], axis)
    threshold = min(shown.size - 1, np.get_printoptions()["threshold"])
    with np.printoptions(threshold=threshold, edgeitems=edge):
        return show(shown).replace(f"shape={shown.shape}", f"shape={shape}", 1)
