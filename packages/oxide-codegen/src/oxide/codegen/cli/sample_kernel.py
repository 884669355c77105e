"""The kernel that `oxide demo` and `oxide doctor` compile."""

from collections.abc import Callable
from typing import Any

import oxide.lang as ox


@ox.kernel
def apply(f: Callable[[Any], Any], x: ox.Array, out: ox.Disjoint) -> None:
    i = ox.index()
    if i < len(out):
        out[i] = f(x[i])
