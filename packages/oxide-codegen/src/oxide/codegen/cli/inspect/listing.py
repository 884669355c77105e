"""Lays out a stage's code, highlighted, with the Python lines beside it."""

import linecache
import os
import re
from collections.abc import Iterator

from rich.syntax import Syntax
from rich.text import Text

from oxide.codegen.cli.inspect.origins import Origin, rows

_CODE_WIDTH = 56
_TAB = 4
# Pygments has no lexer for the IR or SASS, and marks valid LLVM and PTX as errors.
# A later pattern's style replaces an earlier one's.
_STYLES = {
    r"\b\d\w*(\.\d+)?": "blue",
    r"%[\w.]+|\b(U?[RP]\d+|U?RZ|U?PT|SR_[\w.]+)\b": "cyan",
    r"^\s*(/\*\w+\*/)?\s*(@\S+\s+|%[^=]*= )?(?P<word>[A-Za-z][\w.:]*)": "bold",
    r"^\s*\.\w+|\$L\w+|\.L_\w+|\^\d+|^[\w.]+:(?!\S)": "magenta",
    r"'[^']*'|\"[^\"]*\"": "yellow",
    r"/\*.*?\*/|//.*|(^|\s\s); .*": "bright_black",
}


def listing(stage: str, code: str, is_styled: bool) -> Iterator[Text]:
    """Each line of a stage. A Python line is a comment beside the first of its instructions."""
    previous = None
    for line, origin in rows(stage, code):
        text = Text(line.expandtabs(_TAB).rstrip())
        if is_styled:
            _highlight(text)
        if origin is not None and origin != previous:
            text.pad_right(max(_CODE_WIDTH - len(text), 1))
            text.append_text(_comment(origin, is_styled))
            previous = origin
        yield text


def _comment(origin: Origin, is_styled: bool) -> Text:
    if not origin.line:
        return Text.assemble(("// no single line", "bright_black"))
    source = linecache.getline(origin.file, origin.line).strip()
    place = f"// {os.path.basename(origin.file)}:{origin.line}  "
    text = Text.assemble((place, "green"), _python(source) if is_styled else source)
    text.rstrip()
    return text


def _highlight(text: Text) -> None:
    for pattern, style in _STYLES.items():
        for found in re.finditer(pattern, text.plain):
            text.stylize(style, *found.span(found.lastgroup or 0))


def _python(code: str) -> Text:
    # This theme uses the terminal's own colours, so it suits a light background too.
    text = Syntax("", "python", theme="ansi_dark").highlight(code)
    text.justify = None
    return text
