"""Candidate source texts, for a function whose code object names no file that holds it.

It may have been typed at a prompt or in a notebook, or have come from another process: cloudpickle
sends a function's bytecode without its source or its file name. So a pickled kernel carries source
texts along. A text is only a candidate until `matching` has compiled it to the same code.
"""

import ast
import contextlib
import functools
import hashlib
import itertools
import linecache
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

_CELL = re.compile(r"python-input-|ipykernel")
_MAGIC = re.compile(r"run_(?:line|cell)_magic")
_COMMAND_OPTION = re.compile(r"\A-[A-Za-z]*?c")
_DEFINES = re.compile(r"\b(?:def|lambda)\b")
_KEPT_CHARACTERS = 2**24
_SPARE_CHARACTERS = 2**18


class Text(NamedTuple):
    """One version of a file or a notebook cell."""

    name: str
    content: str


# Every operation on these is atomic, so threads and forks need no lock.
_received: dict[Text, int] = {}
_sent: set[int] = set()
_clock = itertools.count()


def local_text(name: str, namespace: dict[str, Any] | None = None) -> Text:
    """The text that `linecache` has under `name`, which is empty if there is none."""
    return Text(name, "".join(linecache.getlines(name, namespace)))


def versions(name: str, namespace: dict[str, Any] | None = None) -> Iterator[Text]:
    """A file as it was first read, then as it is now."""
    yield local_text(name, namespace)
    linecache.checkcache(name)
    yield local_text(name, namespace)


def other_texts(namespace: dict[str, Any]) -> Iterator[Text]:
    """Where to look for a function with these globals, if not in the file that its code names."""
    module = sys.modules.get(str(namespace.get("__name__")))
    files = [namespace.get("__file__"), getattr(module, "__file__", None)]
    yield from sorted(_newest_received(), key=lambda text: text.name != files[0])
    for file in (file for file in files if isinstance(file, str)):
        yield from versions(file)
    yield from _typed()


def typed_texts(code: CodeType) -> Iterator[Text]:
    """Where to look for a function whose file has a name such as `<string>` or `<timed exec>`."""
    return (Text(code.co_filename, text.content) for text in _typed())


def name_here(text: Text) -> str:
    """A file name under which `linecache`, and so error messages, find exactly this text."""
    if local_text(text.name) == text:
        return text.name
    digest = hashlib.sha256(text.content.encode(errors="surrogatepass")).hexdigest()
    name = f"{text.name}@{digest[:6]}"
    lines = [f"{line}\n" for line in text.content.split("\n")]
    linecache.cache[name] = (len(text.content), None, lines, name)
    return name


def send(needed: Iterable[Text]) -> tuple[Text, ...]:
    """The texts to pickle with a kernel: `needed`, and any that may define a function argument.

    Those are the main script, the notebook's cells, and the texts that this process received, since
    it may be a scheduler that forwards the kernel.
    """
    chosen, room = set(needed), _SPARE_CHARACTERS
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    scripts = [local_text(script)] if isinstance(script, str) else []
    for text in (*scripts, *_inputs(), *_newest_received()):
        if text not in chosen and len(text.content) <= room and _DEFINES.search(text.content):
            chosen.add(text)
            room -= len(text.content)
    _sent.update(hash(text) for text in chosen if text not in _received)
    return tuple(sorted(chosen))


def receive(texts: Iterable[Text]) -> None:
    """Keep the texts from `send`, except this process's own, which would change its next pickle."""
    _received.update({text: next(_clock) for text in texts if hash(text) not in _sent})
    room = _KEPT_CHARACTERS
    for text in _newest_received():
        if room < 0:
            _received.pop(text, None)
        room -= len(text.content)


def _newest_received() -> list[Text]:
    stamps = _received.copy()
    return sorted(stamps, key=stamps.__getitem__, reverse=True)


def _inputs() -> list[Text]:
    """The notebook's cells or the prompt's inputs, from the latest."""
    names = [name for name in list(linecache.cache) if _CELL.search(name)]
    texts = [local_text(name) for name in reversed(names) if not _is_alias_or_module(name)]
    # Later releases of Python 3.13 keep the prompt's inputs apart, by their code objects.
    prompt = list(getattr(linecache, "_interactive_cache", {}).values())
    texts += [Text(name, "".join(lines)) for *_, lines, name in reversed(prompt)]
    return list(dict.fromkeys(texts))


def _typed() -> Iterator[Text]:
    for text in _inputs():
        yield text
        yield from _magics(text)
    # One of these is what `python -c` ran. A program may change `sys.argv`, which would say which.
    yield from (Text("<string>", _COMMAND_OPTION.sub("", word)) for word in sys.orig_argv[1:])


def _magics(cell: Text) -> Iterator[Text]:
    """The code given to magics such as `%time`, which IPython has made into strings in the cell."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and _MAGIC.search(cell.content) else None
    for node in ast.walk(parsed(cell.content)) if shell else ():
        match node:
            case ast.Call(ast.Attribute(attr=method), [_, ast.Constant(str(line)), *body]) if (
                _MAGIC.fullmatch(method)
            ):
                # The line's code comes after any options.
                endings = (line[word.start() :] for word in re.finditer(r"\S+", line))
                pieces = [next((end for end in endings if parsed(end).body), "")]
                pieces += [str(one.value) for one in body if isinstance(one, ast.Constant)]
                for piece in filter(_DEFINES.search, pieces):
                    with contextlib.suppress(SyntaxError):
                        text = Text(cell.name, shell.transform_cell(piece))  # type: ignore[union-attr]
                        yield text
                        yield from _magics(text)


def parsed(content: str) -> ast.Module:
    """Parse `content`. The module is empty if it is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(content)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _is_alias_or_module(name: str) -> bool:
    entry = linecache.cache.get(name, ())
    return len(entry) != 4 or entry[1] is not None or bool(re.search(r"@[0-9a-f]{6}$", name))


def is_copy(namespace: dict[str, Any]) -> bool:
    """Whether these globals belong to no imported module, as for a function unpickled by value."""
    module = sys.modules.get(str(namespace.get("__name__")))
    return getattr(module, "__dict__", None) is not namespace


def is_named(value: Any) -> bool:
    """Whether a function or a class can be found again by its module and qualified name."""
    try:
        found = functools.reduce(
            getattr, value.__qualname__.split("."), sys.modules[value.__module__]
        )
    except (AttributeError, KeyError):
        return False
    return found is value


def global_names(code: CodeType) -> list[str]:
    """The globals that `code` and the functions inside it may read, among other names."""
    inner = [global_names(one) for one in code.co_consts if isinstance(one, CodeType)]
    return sorted(set(code.co_names).union(*inner))
