"""An element of a structured array is a view, yet an assignment of several reads them all first."""

import numpy as np
import pytest

import oxide.lang as ox

BODY = np.dtype([("mass", "f4"), ("at", "f8", 2)], align=True)


def shift(a):
    a[1:4] = a[:3]


def reverse(a):
    a[:] = a[::-1]


def transpose(a):
    a[:4].reshape(2, 2)[...] = a[:4].reshape(2, 2).T


def scatter(a):
    a[[1, 0]] = a[:2]


def shift_a_copy(a):
    own = a[:3].copy()
    own[1:] = own[:-1]
    a[:3] = own


@ox.kernel
def call(f, a: ox.Mut):
    f(a)


@pytest.mark.parametrize(
    ("f", "count"),
    [(shift, 4), (reverse, 4), (reverse, 101), (transpose, 4), (scatter, 4), (shift_a_copy, 4)],
)
def test_overlapping_records_are_assigned_as_in_numpy(f, count):
    a = np.zeros(count, BODY)
    a["mass"], a["at"] = np.arange(count), np.arange(2 * count).reshape(count, 2)
    expected = a.copy()
    f(expected)
    call[1, 1](f, a)
    np.testing.assert_array_equal(a, expected)
