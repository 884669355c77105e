"""What a sort orders by, and the items that a radix sort moves for each kind of result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import oxide.lang as ox
from oxide.kernels.collective.ordering import is_float, radix_key, raw_bits
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.dtypes import DType

Item = tuple[Number, ...]

DIGIT_BITS = 8
INDEX_BITS = 32


@dataclass(frozen=True)
class Order:
    """By the elements themselves, or by what `key` gives for each. Either is of `dtype`."""

    dtype: DType
    direction: Literal["ascending", "descending"]
    """A string is a constant in a kernel, where a bool would be tested in each comparison."""
    key: Callable[[Number], Number] | None

    @staticmethod
    def of(
        dtype: DType, descending: bool, key: Callable[[Number], Number] | None = None
    ) -> "Order":
        return Order(dtype, "descending" if descending else "ascending", key)

    @property
    def descending(self) -> bool:
        return self.direction == "descending"

    def number(self, element: Number) -> Number:
        return element if self.key is None else self.dtype.type(self.key(element))

    def bits(self, element: Number) -> Number:
        return radix_key(self.number(element), self.descending)


@dataclass(frozen=True)
class Elements:
    """The items of `sort`. Each is the element itself, so that -0.0 and a NaN keep their bits.

    An item's first number has the result's dtype, so that the result can hold it between passes.
    """

    order: Order

    @property
    def digits(self) -> int:
        return self.order.dtype.itemsize

    @property
    def is_verifiable(self) -> bool:
        """Whether `follows` can tell if a tile's pass was as good as a stable one."""
        return self.order.key is None

    def encode(self, element: Number, position: int) -> Item:
        return (element,)

    def decode(self, item: Item) -> Number:
        return item[0]

    def bits(self, item: Item) -> Number:
        return self.order.bits(item[0])

    def follows(self, earlier: Item, item: Item, shift: ox.u32) -> bool:
        """Whether neighbours are in order, by the digit at `shift` and those below it."""
        bits, (number,) = self.bits(item), item
        unsorted = 8 * bits.itemsize - DIGIT_BITS - shift & 8 * bits.itemsize - 1
        is_ordered = self.bits(earlier) << unsorted <= bits << unsorted
        if is_float(number):  # These tie with numbers of other bits, so a swap would not show.
            is_ordered &= (number == number) & (raw_bits(number) != 1 << 8 * number.itemsize - 1)
        return bool(is_ordered)


@dataclass(frozen=True)
class Indices(Elements):
    """The items of `argsort`: an i64 with 32 bits of the radix key above the index.

    A key of 8 bytes takes two sorts. The first carries the key's high half as a second number, and
    leaves it above the index for `HighHalves`.
    """

    @property
    def digits(self) -> int:
        return min(self.order.dtype.itemsize, 4)

    @property
    def is_verifiable(self) -> bool:
        return True

    def encode(self, element: Number, position: int) -> Item:
        bits = self.order.bits(element)
        word = _packed(ox.u32(bits), ox.u32(ox.i64(position)))
        return (word, ox.u32(bits >> INDEX_BITS)) if bits.itemsize == 8 else (word,)

    def decode(self, item: Item) -> Number:
        return _packed(item[1] if len(item) > 1 else ox.u32(0), ox.u32(item[0]))

    def bits(self, item: Item) -> Number:
        return ox.u32(item[0] >> INDEX_BITS)

    def follows(self, earlier: Item, item: Item, shift: ox.u32) -> bool:
        unsorted = INDEX_BITS - DIGIT_BITS - shift & 31
        a, b = [_packed(self.bits(x) << unsorted, ox.u32(x[0])) for x in (earlier, item)]
        return bool(a.view(ox.u64) <= b.view(ox.u64))


@dataclass(frozen=True)
class HighHalves(Indices):
    """The second sort of an `argsort` by 8 bytes. Its items do not show how ties are ordered."""

    @property
    def is_verifiable(self) -> bool:
        return False


def _packed(high: ox.u32, low: ox.u32) -> ox.i64:
    return (ox.u64(high) << INDEX_BITS | ox.u64(low)).view(ox.i64)
