"""The disk cache of machine code. Any failure to read or write it counts as a miss."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

import llvmlite

from oxide.codegen.cache_folder import CacheFolder

DEFAULT_LIMIT = 2**30

_BACK_END = ("llvm", "ptx", "cpu", "checker")
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", re.I | re.ASCII)


def folder() -> CacheFolder | None:
    """This user's cache folder: under `OXIDE_CACHE_DIR`, else in the platform's cache directory, or
    `None` if there is no home directory.

    Raises `ValueError` if `OXIDE_CACHE_SIZE` is not a size.
    """
    if not (root := os.environ.get("OXIDE_CACHE_DIR")):
        import platformdirs

        try:
            root = platformdirs.user_cache_dir("oxide")
        except (KeyError, OSError, RuntimeError):
            return None
    root = os.path.expanduser(root)
    if root.startswith("~"):
        return None
    owner = f"-{os.geteuid()}" if hasattr(os, "geteuid") else ""
    return CacheFolder(Path(root, f"oxide-cache{owner}"), limit())


def limit() -> int:
    """The most bytes that the cache keeps. Raises `ValueError` if the setting is not a size."""
    text = os.environ.get("OXIDE_CACHE_SIZE", "").strip()
    if not text:
        return DEFAULT_LIMIT
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(
            f"OXIDE_CACHE_SIZE={text!r} is not a size; write one such as 500M or 2G,"
            " or 0 for no disk cache"
        )
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def cached(key: str, compute: Callable[[], bytes]) -> bytes:
    """The cached result of `compute`, which may depend only on `key` and the back end's source."""
    store = folder()
    if store is None or not store.limit:
        return compute()
    name = hashlib.sha256(_compiler_identity() + key.encode(errors="surrogatepass")).hexdigest()
    with contextlib.suppress(OSError):
        if (content := store.read(name)) is not None:
            return content
    content = compute()
    with contextlib.suppress(OSError):
        store.write(name, content)
    return content


@functools.cache
def _compiler_identity() -> bytes:
    """A digest of the source from IR text to machine code, so any edit invalidates the cache."""
    from oxide import ir
    from oxide.runtime import abi

    folders = [Path(__file__).parent / name for name in _BACK_END]
    folders += [Path(ir.__file__).parent, Path(abi.__file__).parent]
    return str(llvmlite.__version__).encode() + source_digest(*folders)


def source_digest(*folders: Path) -> bytes:
    digest = hashlib.sha256()
    for package in folders:
        for path in sorted([*package.rglob("*.py"), *package.glob("*.ll")]):
            digest.update(path.read_bytes())
    return digest.digest()
