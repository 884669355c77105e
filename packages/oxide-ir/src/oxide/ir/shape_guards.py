"""What compiled code may assume about a launch. The analyses make these, and the JIT tests them."""

from collections.abc import Mapping
from typing import NamedTuple

Quantity = int | tuple[str, int]
"""A number that the host knows at launch: a parameter's position; an extent of the grid or block
such as `("block_dim", 0)`; `("alignment", position)`, the part of 16 that divides a stride; or
`("length", position)`, an array's length as the frontend sees it. That is known even where the
passes may assume nothing, since some kernels cannot be compiled without it."""


class ShapeGuard(NamedTuple):
    """An assumption about the launch: `sum(coefficient * quantity) + constant >= 0`.

    The compiled code is valid only for launches that satisfy it, so the host tests it on each.
    """

    terms: tuple[tuple[Quantity, int], ...]
    constant: int

    def holds(self, launch: Mapping[Quantity, int]) -> bool:
        """Whether `launch` satisfies the guard. False if it lacks one of the quantities."""
        if any(quantity not in launch for quantity, _ in self.terms):
            return False
        return self.constant + sum(launch[quantity] * c for quantity, c in self.terms) >= 0
