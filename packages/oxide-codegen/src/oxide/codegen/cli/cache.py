"""`oxide cache`: where the disk cache is and how full, or empty it."""

import argparse
import json
import os
from typing import Any

from oxide.codegen import cache
from oxide.codegen.cache_folder import CacheFolder
from oxide.runtime import OxideError

_DESCRIPTION = """\
Show the disk cache of compiled kernels, or clear it. OXIDE_CACHE_DIR moves it,
and OXIDE_CACHE_SIZE sets its limit, such as 500M or 2G."""


def add_command(commands: Any) -> None:
    """Add `cache` to argparse's subcommands."""
    parser = commands.add_parser(
        "cache", help="show or clear the disk cache", description=_DESCRIPTION
    )
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    parser.add_argument("--json", action="store_true", help="print the facts as a JSON object")


def run(options: argparse.Namespace) -> int:
    """Raises `OxideError` if the limit is not a size, or the cache cannot be cleared."""
    try:
        folder, limit = cache.folder(), cache.limit()
    except ValueError as error:
        raise OxideError(str(error)) from None
    try:
        removed = folder.clear() if folder and options.action == "clear" else []
    except OSError as error:
        raise OxideError(f"cannot clear the cache: {error}") from None
    facts = _facts(folder, limit)
    if options.action == "clear":
        facts["removed"] = len(removed)
    if options.json:
        print(json.dumps(facts, indent=2))
        return 0
    for name, value in facts.items():
        if value is not None:
            shown = _in_units(value) if name in ("size", "limit") else value
            print(f"{name:<9}{shown}")
    return 0


def _facts(folder: CacheFolder | None, limit: int) -> dict[str, Any]:
    facts: dict[str, Any] = {"folder": None, "entries": 0, "size": 0, "limit": limit}
    if folder is None:
        return facts | {"problem": "there is no home directory; set OXIDE_CACHE_DIR"}
    try:
        entries = folder.entries()
    except OSError as error:
        entries, problem = [], f"the cache is not used: {error}"
    else:
        problem = _obstacle(folder)
    return facts | {
        "folder": os.path.abspath(folder.path),
        "entries": len(entries),
        "size": sum(entry.size for entry in entries),
        "problem": problem or None,
    }


def _obstacle(folder: CacheFolder) -> str:
    if not folder.limit:
        return "the cache is not used: OXIDE_CACHE_SIZE is 0"
    nearest = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    return "" if os.access(nearest, os.W_OK) else f"nothing is added: {nearest} cannot be written"


def _in_units(size: float) -> str:
    for unit in ("KiB", "MiB"):
        if (size := size / 1024) < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} GiB"
