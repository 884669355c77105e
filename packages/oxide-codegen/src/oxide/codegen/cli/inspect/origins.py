"""Pairs the lines of each stage's text with the Python lines that they came from."""

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from oxide import ir


class Origin(NamedTuple):
    """A line of Python. Line 0 is for code that an optimiser has moved or merged."""

    file: str
    line: int


Row = tuple[str, Origin | None]
"""A line of code, with its origin if it is one that names it."""

_IR_LOCATION = re.compile(r" #\d+(?=(?: \([^()]*\))? \{$|$)")
_PTX_FILE = re.compile(r'^\s*\.file\s+(\d+) "(.*)"$', re.M)
_PTX_MARK = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_SASS_MARK = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_NO_INSTRUCTION = re.compile(r"\s*(//.*|\S+:\s*(//.*)?|[{}]|)")


def rows(stage: str, code: str) -> Iterator[Row]:
    """The lines of `code`, less the marks and tables that only say where they came from."""
    if stage == "ir":
        return _ir_rows(code)
    if stage == "ptx":
        files = dict(_PTX_FILE.findall(code))
        return _marked_rows(_PTX_FILE.sub("", code), _PTX_MARK, files.__getitem__)
    if stage == "sass":
        # The listing's margins would leave no room beside it.
        code = re.sub(r"^ +(/\*\w+\*/) {1,13}", r"\t\1", code, flags=re.M)
        return _marked_rows(code, _SASS_MARK, str)
    return ((line, None) for line in code.splitlines())


def _ir_rows(code: str) -> Iterator[Row]:
    places = (op.location.for_user() for op in ir.parse(code).body.walk() if op.location)
    for line in code.split("\n"):
        if line and not line.startswith("#"):  # The table of locations follows the kernel.
            bare, is_located = _IR_LOCATION.subn("", line)
            yield bare, Origin(*next(places)[:2]) if is_located else None


def _marked_rows(code: str, mark: re.Pattern[str], name: Callable[[str], str]) -> Iterator[Row]:
    """A mark gives the file and line of the instructions that follow it."""
    origin = None
    for line in code.strip("\n").split("\n"):
        if found := mark.match(line):
            origin = Origin(_path(name(found[1])), int(found[2]))
        elif _NO_INSTRUCTION.fullmatch(line):
            yield line, None
        else:
            yield line, origin
            origin = None


def _path(name: str) -> str:
    """A line table spells as in a URL what PTX cannot, but leaves a `%` as it is."""
    return name if os.path.exists(name) else unquote(name, errors="surrogateescape")
