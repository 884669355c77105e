"""What a user's function brings into a call: code, numbers, and arrays beside the call's own."""

from collections.abc import Hashable
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.filling import Variant
from oxide.kernels.operands import refuse_gradient
from oxide.kernels.work import Work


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


def require_no_gradient(array: rt.ArrayView) -> None:
    """For an array that a user's function captures, or reaches by name."""
    if array.requires_grad:
        refuse_gradient(f"a tensor of shape {array.shape} that the call's function reads")


def without_gradients(compute: Variant, work: Work, *views: rt.ArrayView) -> None:
    """Run a variant, but refuse what it reaches by name, which only its compiled kernels know."""
    compute(_WorkWithoutGradients(work), *views)


class _WorkWithoutGradients(Work):
    def __init__(self, work: Work) -> None:
        vars(self).update(vars(work))

    def launch(self, launch: rt.Launch, *args: Any) -> None:
        super().launch(launch.checking_named(require_no_gradient), *args)
