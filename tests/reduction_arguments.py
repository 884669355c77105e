"""What the reduction kernels are compiled for in an f32 sum of an aligned matrix."""

import operator

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import Unraveller
from oxide.kernels.reduction.batches import Share
from oxide.kernels.reduction.monoids import Total

_SUM = Total((ox.f32(0),), operator.add, np.dtype(ox.f32))
_VECTOR, _MATRIX = ((ox.spec(ox.f32, ndim, order="C"),) for ndim in (1, 2))
_AXIS = Unraveller.of((64,))
_LINES = _SUM, _MATRIX, _MATRIX, _AXIS, _AXIS, Share(*[ox.u32(1)] * 4, reach=64)

ROWS = (*_LINES, 3, 4, 4, True)
COLUMNS = (*_LINES, 8, 32, 4, 4, True)
SHORT_ROWS = (_SUM, _VECTOR, _VECTOR, 5, 816, 4, False)
