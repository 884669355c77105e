"""A MkDocs hook that fills an API page with an entry for each name in a module's `__all__`.

mkdocstrings alone would show `ox.warp` as an assignment and not as its methods, and would take the
function `ok.matmul` for the folder of that name. So this imports the module, and tells it where
each object is really defined.
"""

import importlib
import inspect
import json
import logging
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mkdocs.structure.pages import Page

# The paragraph before the marker is for those who read the page's source.
MARKER = re.compile(r"^(?:.+\n)+\n<!-- public names: ([\w.]+) as (\w+) -->", re.M)

log = logging.getLogger("mkdocs.hooks.public_names")


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    def expand(marker: re.Match[str]) -> str:
        module = importlib.import_module(marker[1])
        page.meta["public_names"] = [f"{marker[2]}.{name}" for name in module.__all__]
        return "\n\n".join(_entries(module, marker[2], level=2))

    return MARKER.sub(expand, markdown)


def on_page_content(html: str, page: Page, **_: Any) -> None:
    shown = set(re.findall(r"\w+\.\w+", re.sub(r"<[^>]*>", "", html)))
    for name in page.meta.get("public_names", []):
        if name not in shown:
            log.warning("%s does not show %s", page.file.src_uri, name)


def _entries(module: ModuleType, prefix: str, level: int) -> Iterator[str]:
    definitions: dict[str, list[str]] = {}
    modules, constants = {}, {}
    for name in sorted(module.__all__, key=str.lower):
        value, label = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            modules[label] = value
        elif path := _definition(module, name):
            definitions.setdefault(path, []).append(label)
        else:
            constants[label] = value

    for path, labels in definitions.items():
        heading = ", ".join(labels)
        options = {"heading": heading, "toc_label": heading, "heading_level": level}
        yield f"::: {path}\n    options: {json.dumps(options)}"
    for label, value in modules.items():
        yield f"{'#' * level} {label}\n\n{inspect.getdoc(value) or ''}"
        if hasattr(value, "__all__"):
            yield from _entries(value, label, level + 1)
    if constants:
        rows = (f"| `{label}` | {_describe(value)} |" for label, value in constants.items())
        yield "\n".join([f"{'#' * level} Constants\n\n| Name | Value |\n|---|---|", *rows])


def _definition(module: ModuleType, name: str) -> str | None:
    """The path of what documents a public name, or `None` if it is a plain constant."""
    value = getattr(module, name)
    if inspect.isclass(value) or inspect.isfunction(value):
        if value.__module__.startswith("oxide."):
            return f"{value.__module__}.{value.__qualname__}"
    elif (kind := type(value)).__module__.startswith("oxide.lang."):
        return f"{kind.__module__}.{kind.__qualname__}"
    return None


def _describe(value: object) -> str:
    if inspect.isclass(value):
        return f"`{value.__module__}.{value.__name__}`"
    return f"`{value}`"
