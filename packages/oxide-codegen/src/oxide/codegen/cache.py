"""The disk cache of machine code. Any failure to read or write it counts as a miss."""

import contextlib
import functools
import hashlib
import importlib.util
import locale
import os
import re
import site
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import llvmlite
import numpy as np

import oxide
from oxide import ir
from oxide.codegen import IMPORTED_AT
from oxide.codegen.cache_folder import CacheFolder
from oxide.runtime import abi

DEFAULT_LIMIT = 2**30

_BACK_END = ("llvm", "ptx", "cpu", "checker")
_TOOLKITS = ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
_NO_EFFECT_ON_CODE = ("OXIDE_CACHE_", "OXIDE_TUNING_DIR", "OXIDE_DEVICE", "OXIDE_PROFILE")
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", re.I | re.ASCII)


def folder() -> CacheFolder | None:
    """This user's cache folder: under `OXIDE_CACHE_DIR`, else in the platform's cache directory, or
    `None` if there is no home directory.

    Raises `ValueError` if `OXIDE_CACHE_SIZE` is not a size.
    """
    root = os.path.expanduser(os.environ.get("OXIDE_CACHE_DIR") or _default_root())
    if not root or root.startswith("~"):
        return None
    owner = f"-{os.geteuid()}" if hasattr(os, "geteuid") else ""
    return CacheFolder(Path(root, f"oxide-cache{owner}"), limit())


def _default_root() -> str:
    if sys.platform == "linux":  # Importing platformdirs would add a sixth to a warm start.
        home = os.environ.get("XDG_CACHE_HOME", "").strip()
        return os.path.join(home if os.path.isabs(home) else "~/.cache", "oxide")
    import platformdirs

    try:
        return platformdirs.user_cache_dir("oxide")
    except (KeyError, OSError, RuntimeError):
        return ""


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


def is_on() -> bool:
    store = folder()
    return store is not None and store.limit > 0


def is_empty() -> bool:
    """Whether the cache is off, or has never been written."""
    store = folder()
    return store is None or not store.limit or not os.path.isdir(store.path)


def read(key: str) -> bytes | None:
    """What was last written under `key`, if that is still there and intact."""
    if (store := folder()) is not None and store.limit:
        with contextlib.suppress(OSError):
            return store.read(_name(key))
    return None


def write(key: str, content: bytes) -> None:
    if (store := folder()) is not None and store.limit:
        with contextlib.suppress(OSError):
            store.write(_name(key), content)


def _name(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def cached(key: str, compute: Callable[[], bytes]) -> bytes:
    """The cached result of `compute`, which may depend only on `key` and the back end's source."""
    if not is_on():
        return compute()
    key = f"{_compiler_identity().hex()} {key}"
    if (content := read(key)) is None:
        write(key, content := compute())
    return content


@functools.cache
def _compiler_identity() -> bytes:
    """A digest of the source from IR text to machine code, so any edit invalidates the cache."""
    folders = [Path(__file__).parent / name for name in _BACK_END]
    folders += [Path(ir.__file__).parent, Path(abi.__file__).parent]
    return str(llvmlite.__version__).encode() + source_digest(*folders)


def source_digest(*folders: Path) -> bytes:
    digest = hashlib.sha256()
    for package in folders:
        for entry in _sources(str(package)):
            with open(entry.path, "rb", buffering=0) as file:
                digest.update(os.fsencode(entry.name) + file.read())
    return digest.digest()


@functools.cache
def _packages() -> tuple[str, ...]:
    """The folder of each package in the namespace `oxide`. An earlier one hides a later one."""
    entries = [entry for root in oxide.__path__ for entry in _listing(root) if entry.is_dir()]
    folders = {entry.name: os.path.join(entry.path, "") for entry in reversed(entries)}
    return tuple(sorted(folders.values()))


def is_own_file(path: str) -> bool:
    """Whether `installation` covers the text of this file."""
    return path.startswith(_packages())


def installation() -> str | None:
    """Identifies the code of Oxide and its dependencies, or is `None` if that is not known."""
    return _installation() if is_unedited() else None


def settings() -> str:
    """All else that a kernel's code depends on outside the user's program."""
    variables = sorted(
        (name, os.environ[name])
        for name in os.environ
        if name in _TOOLKITS
        or (name.startswith("OXIDE_") and not name.startswith(_NO_EFFECT_ON_CODE))
    )
    formats = np.get_printoptions()["legacy"], locale.setlocale(locale.LC_NUMERIC)
    return repr((variables, formats))


def is_unedited() -> bool:
    """Whether Oxide's source files are as they were when the process imported its first one."""
    return _recent_versions(len(sys.modules)) is not None


@functools.lru_cache(maxsize=1)
def _recent_versions(modules: int) -> list[tuple[object, ...]] | None:
    """A module that is imported on use may have been edited since the digest was taken. So this
    looks at the files again whenever the number of modules has changed."""
    return source_versions()


@functools.cache
def _installation() -> str | None:
    if (versions := _recent_versions(len(sys.modules))) is None:
        return None
    # As in git's index, files whose status is the same as before need not be read.
    if (digest := read(key := repr(versions))) is None:
        digest = source_digest(*map(Path, _packages()))
        if source_versions() != versions:
            return None
        write(key, digest)
    ml_dtypes = _ml_dtypes_init()
    folders = [os.path.join(llvmlite.__path__[0], "binding"), os.path.join(np.__path__[0], "_core")]
    folders.append(str(ml_dtypes.parent))
    for packages in (*site.getsitepackages(), site.getusersitepackages()):
        folders += map(str, Path(packages, "nvidia").glob("*/nvvm/libdevice"))
    files = [(e.path, *stamp(e.path)) for path in folders for e in _listing(path) if e.is_file()]
    releases = [sys.version, sys.flags.optimize, llvmlite.__version__, np.__version__]
    try:
        releases.append(ml_dtypes.read_bytes())
    except OSError:
        return None
    return _name(repr((_packages(), digest, releases, files)))


def _ml_dtypes_init() -> Path:
    """The file that holds the version of ml_dtypes, which is too slow to import for that."""
    found = importlib.util.find_spec("ml_dtypes")
    return Path((found and found.origin) or "")


def source_versions() -> list[tuple[object, ...]] | None:
    """The status of each of Oxide's source files, or `None` if they may not be what is running."""
    versions: list[tuple[object, ...]] = []
    try:
        for entry in (entry for root in _packages() for entry in _sources(root)):
            status = entry.stat()
            times = status.st_mtime_ns, status.st_ctime_ns
            if max(times) >= IMPORTED_AT:
                return None
            versions.append((entry.path, status.st_ino, status.st_size, *times))
    except OSError:
        return None
    # A program may be frozen or zipped, or find a package by an import hook.
    is_whole = {__file__, ir.__file__, abi.__file__} <= {version[0] for version in versions}
    return versions if is_whole else None


def stamp(path: str) -> tuple[int, ...]:
    """Changes when an installed file does, and survives being copied into a container's image."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns


def _sources(path: str) -> Iterator[os.DirEntry[str]]:
    for entry in _listing(path):
        if entry.name.endswith((".py", ".ll")):
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def _listing(path: str) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError:
        return []
