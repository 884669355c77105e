"""Finds the cell of an address."""

from oxide.codegen.checker.native.routines import routine
from oxide.codegen.checker.native.structs import WORD, Words
from oxide.codegen.checker.tracking import arena
from oxide.codegen.checker.tracking.state import Cell, Checker, Region

_PAGE_BITS = 8


@routine
def new_region(checker: Checker, low: int, size: int, granule: int) -> Region:
    region = Region(arena.reserve(checker, Region.SIZE))
    region.low, region.size = low, size
    while 1 << region.shift < granule:
        region.shift += 1
    pages = (size >> region.shift >> _PAGE_BITS) + 1
    # A table that does not fit is never used, and must not take the reserve.
    region.pages = Words(arena.reserve(checker, pages * WORD))
    checker.top = min(checker.top, checker.limit)
    return region


def region_of(checker: Checker, address: int) -> Region:
    """The region of a global address. There is none where nothing can be written."""
    region = checker.regions
    while region and not 0 <= address - region.low < region.size:
        region = region.next
    return region


def _locate(region: Region, address: int) -> tuple[int, int]:
    """The number of a cell's page, and its offset there."""
    number = address - region.low >> (region.shift & 63)
    return number >> _PAGE_BITS, (number & (1 << _PAGE_BITS) - 1) * Cell.SIZE


def existing_cell(region: Region, address: int) -> Cell:
    page, offset = _locate(region, address)
    return Cell(region.pages[page] + offset if region.pages[page] else 0)


def cell_of(checker: Checker, region: Region, address: int) -> Cell:
    page, offset = _locate(region, address)
    if not region.pages[page]:
        region.pages[page] = arena.reserve(checker, Cell.SIZE << _PAGE_BITS)
    return Cell(region.pages[page] + offset)
