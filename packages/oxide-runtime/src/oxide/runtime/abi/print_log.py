"""How a kernel's `print` calls reach the host, which formats them.

The log is an array of 64-bit words that the launch passes as an extra argument. Word 0 counts the
words asked for so far. A thread takes room by adding to it, and if that room exists, writes the
number of its format, counted from 1, and then one word for each real number.
"""

from typing import NamedTuple

LOG_WORDS = 1 << 20


class PrintFormat(NamedTuple):
    """The text of one `print`."""

    template: str
    """For `str.format`, with one positional field for each of `values`."""
    values: tuple[type, ...]
    """The class of each number, Python's or NumPy's. A complex one takes two words."""
    to_stderr: bool = False


class PrintLog(NamedTuple):
    """Where the log stands among the parameters, and what may be written to it."""

    position: int
    formats: tuple[PrintFormat, ...]
