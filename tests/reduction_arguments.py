"""What the reduction kernels are compiled for in an f32 sum of an aligned matrix."""

import operator

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.device_reduce import Arrangement
from oxide.kernels.collective.monoid import Total
from oxide.kernels.dispatch.indexing import FastUnravel

_SUM = Total(operator.add, np.dtype(ox.f32), (ox.f32(0),))
_VECTOR, _MATRIX = ((ox.spec(ox.f32, ndim, order="C"),) for ndim in (1, 2))
_AXIS = FastUnravel.of((64,))
_SHARED = _SUM, _MATRIX, _MATRIX, _AXIS, _AXIS, Arrangement(*[ox.u32(1)] * 4, span=64)

ROWS = (*_SHARED, 3, 4, 4, True)
COLUMNS = (*_SHARED, 8, 32, 4, 4, True)
SHORT_ROWS = (_SUM, _VECTOR, _VECTOR, 5, 816, 4, False)
