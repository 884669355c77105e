"""Copies between arrays of one shape, with any strides and dtypes."""

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.indexing import unravel
from oxide.kernels.work import Work


@ox.kernel(block=256)
def copy_elements(source: ox.Array, destination: ox.Mut) -> None:
    position = ox.index()
    if position < source.size:
        at = unravel(position, source.shape)
        destination[at] = destination.dtype.type(source[at])


def copy(work: Work, source: rt.ArrayView, destination: rt.ArrayView) -> None:
    if destination.ndim == 2 and destination.spec.unit_axis == 0:
        source, destination = source.T, destination.T
    work.launch(copy_elements.over(source.size), source, destination)
