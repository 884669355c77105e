"""The disk cache. It can only save time: any failure to read or write it counts as a miss."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite

_DIGEST_BYTES = hashlib.sha256().digest_size
_BACK_END = ("llvm", "ptx", "cpu", "checker")


def directory() -> Path:
    """`OXIDE_CACHE_DIR`, else the user's cache folder."""
    if chosen := os.environ.get("OXIDE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("oxide")


def cached(key: str, compute: Callable[[], bytes]) -> bytes:
    """What `compute` gives, which must depend on `key` and the back end alone."""
    path = directory() / hashlib.sha256(_compiler_identity() + key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    content = compute()
    with contextlib.suppress(OSError):
        _publish(path, hashlib.sha256(content).digest() + content)
    return content


def _publish(path: Path, entry: bytes) -> None:
    """Other processes see the whole entry or none of it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


@functools.cache
def _compiler_identity() -> bytes:
    """A digest of all the code between the IR's text and the machine's, versioned or not."""
    from oxide import ir
    from oxide.runtime import abi

    folders = [Path(__file__).parent / name for name in _BACK_END]
    folders += [Path(ir.__file__).parent, Path(abi.__file__).parent]
    return str(llvmlite.__version__).encode() + source_digest(*folders)


def source_digest(*folders: Path) -> bytes:
    """A digest of the code in some folders."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted([*folder.rglob("*.py"), *folder.glob("*.ll")]):
            digest.update(path.read_bytes())
    return digest.digest()
