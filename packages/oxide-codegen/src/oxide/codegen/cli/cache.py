"""`oxide cache`: shows the disk cache's location and size, or clears it."""

import argparse
import json
import os
import tempfile
from typing import Any

from oxide.codegen.cache_folder import CacheFolder
from oxide.codegen.cli.parsing import Commands, add_parser
from oxide.runtime import OxideError

_DESCRIPTION = "Show the disk cache of compiled kernels, or clear it."
_EPILOG = """\
environment:
  OXIDE_CACHE_DIR   where the cache's folder is made
  OXIDE_CACHE_SIZE  its limit, such as 500M or 2G; 0 turns it off"""


def add_command(commands: Commands) -> argparse.ArgumentParser:
    parser = add_parser(commands, "cache", "show or clear the disk cache", _DESCRIPTION, _EPILOG)
    parser.add_argument(
        "action", nargs="?", choices=["show", "clear"], default="show", help="by default show"
    )
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    return parser


def run(options: argparse.Namespace) -> int:
    """Raises `OxideError` if the limit is not a size, or the cache cannot be cleared."""
    folder, limit = settings()
    try:
        removed = folder.clear() if folder and options.action == "clear" else []
    except OSError as error:
        raise OxideError(f"cannot clear the cache: {error}") from None
    facts = facts_of(folder, limit)
    if options.action == "clear":
        facts["removed"] = len(removed)
    if options.json:
        print(json.dumps(facts, indent=2))
        return 0
    for name, value in facts.items():
        if value is not None:
            shown = in_units(value) if name in ("size", "limit") else value
            print(f"{name:<9}{shown}")
    return 0


def settings() -> tuple[CacheFolder | None, int]:
    """The cache's folder and limit. Raises `OxideError` if the limit is not a size."""
    from oxide.codegen import cache

    try:
        return cache.folder(), cache.limit()
    except ValueError as error:
        raise OxideError(str(error)) from None


def facts_of(folder: CacheFolder | None, limit: int) -> dict[str, Any]:
    """What `--json` prints."""
    facts: dict[str, Any] = {"folder": None, "entries": 0, "size": 0, "limit": limit}
    if folder is None:
        return facts | {"problem": "there is no home directory; set OXIDE_CACHE_DIR"}
    problem: str | None
    try:
        entries = folder.entries()
    except OSError as error:
        entries, problem = [], f"the cache is not used: {error}"
    else:
        problem = _write_problem(folder)
    return facts | {
        "folder": os.path.abspath(folder.path),
        "entries": len(entries),
        "size": sum(entry.size for entry in entries),
        "problem": problem,
    }


def in_units(size: float) -> str:
    """Format a number of bytes as KiB, MiB or GiB."""
    for unit in ("KiB", "MiB"):
        if (size := size / 1024) < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} GiB"


def _write_problem(folder: CacheFolder) -> str | None:
    if not folder.limit:
        return "the cache is not used: OXIDE_CACHE_SIZE is 0"
    nearest = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    try:
        # Write a byte, since checking permissions would not detect a full disk.
        with tempfile.TemporaryFile(dir=nearest) as file:
            file.write(b"\0")
    except OSError as error:
        return f"nothing is added: {nearest} cannot be written ({error.strerror})"
    return None
