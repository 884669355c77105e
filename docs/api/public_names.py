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
import runpy
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.structure.pages import Page

# The paragraph before the marker is for those who read the page's source.
MARKER = re.compile(r"^(?:.+\n)+\n<!-- public names: ([\w.]+) as (\w+) -->", re.M)

# This knows which constructors and members are not public, and which classes have no name.
SURFACE = runpy.run_path(str(Path(__file__).parents[2] / "tests/public_surface.py"))

# An alias does not know where it was defined.
ALIASES = {"Const": "oxide.codegen.frontend.markers.Const", "Pass": "oxide.ir.passes.Pass"}

log = logging.getLogger("mkdocs.hooks.public_names")


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    def expand(marker: re.Match[str]) -> str:
        module = importlib.import_module(marker[1])
        page.meta["public_names"] = [f"{marker[2]}.{name}" for name in module.__all__]
        results = [
            _entry(f"{cls.__module__}.{cls.__qualname__}", cls, label, level=2)
            for label, cls in SURFACE["RESULTS"].items()
            if label.startswith(f"{marker[2]}.")
        ]
        return "\n\n".join([*_entries(module, marker[2], level=2), *results])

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
        value = getattr(module, labels[0].rpartition(".")[2])
        yield _entry(path, value, ", ".join(labels), level)
    for label, value in modules.items():
        yield f"{'#' * level} {label}\n\n{inspect.getdoc(value) or ''}"
        if hasattr(value, "__all__"):
            yield from _entries(value, label, level + 1)
    if constants:
        rows = (f"| `{label}` | {_describe(value)} |" for label, value in constants.items())
        yield "\n".join([f"{'#' * level} Constants\n\n| Name | Value |\n|---|---|", *rows])


def _entry(path: str, value: Any, heading: str, level: int) -> str:
    options: dict[str, Any] = {"heading": heading, "toc_label": heading, "heading_level": level}
    if inspect.isclass(value):
        options["merge_init_into_class"] = value not in SURFACE["MADE_BY_OXIDE"]
        if hidden := SURFACE["internal_members"](value):
            options["filters"] = ["!^_", "^__getitem__$", f"!^({'|'.join(hidden)})$"]
    return f"::: {path}\n    options: {json.dumps(options)}"


def _definition(module: ModuleType, name: str) -> str | None:
    """The path of what documents a public name, or `None` if it is a plain constant."""
    value = getattr(module, name)
    if inspect.isclass(value) or inspect.isfunction(value):
        if value.__module__.startswith("oxide."):
            return f"{value.__module__}.{value.__qualname__}"
    elif (kind := type(value)).__module__.startswith("oxide.lang."):
        return f"{kind.__module__}.{kind.__qualname__}"
    return ALIASES.get(name)


def _describe(value: object) -> str:
    if inspect.isclass(value):
        return f"`{value.__module__}.{value.__name__}`"
    if isinstance(value, dict):
        return "By name: " + ", ".join(f"`{name}`" for name in value)
    if isinstance(value, tuple):
        return ", ".join(f"`{function.__name__}`" for function in value)
    return f"`{value}`"
