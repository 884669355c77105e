"""The disk cache's files, which processes share with no lock that a killed one could keep.

An entry is written in `drafts/` and then renamed, so a reader sees all of it or none. The length of
the file `tally` counts the blocks written, so the folder is listed only when it may be full.
"""

import contextlib
import hashlib
import os
import re
import stat
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_DRAFT = re.compile(r"[0-9a-f]{64}\.\w+\.draft")
_LENGTH_BYTES = 8
_HEADER_BYTES = _LENGTH_BYTES + hashlib.sha256().digest_size
_BLOCK = 4096
_DRAFT_SECONDS = 600
_LEFT_AFTER_TRIMMING = 0.8
# Opening a FIFO would otherwise wait for its other end.
_PLAIN_FILE = sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))


class CacheFile(NamedTuple):
    """An entry or a draft. These sort with the least recently used first."""

    used: float
    size: int
    """In bytes, rounded up to whole blocks."""
    path: Path


class CacheFolder(NamedTuple):
    """A folder with up to `limit` bytes of entries. Its methods raise `OSError`."""

    path: Path
    limit: int

    def read(self, name: str) -> bytes | None:
        """The entry's content, or `None` if it is corrupt or another user could have written it."""
        _require_private(self.path)
        path = self.path / f"{name}.entry"
        with open(path, "rb", opener=_open_plain) as file:
            # The open file is checked too, since the folder may have been swapped by now.
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or _exposure(status) or status.st_size > self.limit:
                return None
            header = file.read(_HEADER_BYTES)
            length = int.from_bytes(header[:_LENGTH_BYTES], "little")
            if status.st_size != _HEADER_BYTES + length:
                return None
            content = file.read(length)
        if header != _header(name, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return content

    def write(self, name: str, content: bytes) -> None:
        """Add an entry, and remove the least recently used ones if that passes the limit."""
        import tempfile  # Slow to import, and a warm start writes nothing.

        entry, path = _header(name, content) + content, self.path / f"{name}.entry"
        if _rounded(len(entry)) > self.limit:
            return
        self.prepare()
        self._remove_drafts(older_than=_DRAFT_SECONDS)
        descriptor, draft = tempfile.mkstemp(".draft", f"{name}.", self.path / "drafts")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(entry)
            with contextlib.suppress(OSError):
                path.rmdir()  # A rename replaces anything else.
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        if self._may_be_full(added=_rounded(len(entry))):
            self._trim()

    def prepare(self) -> None:
        """Make the folders. Raises `PermissionError` if one is there and is not private."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in (self.path, self.path / "drafts"):
            with contextlib.suppress(FileExistsError):
                path.mkdir(mode=0o700)
            _require_private(path)

    def entries(self) -> list[CacheFile]:
        """Every entry, including corrupt ones."""
        return _files(self.path, _ENTRY)

    def clear(self) -> list[CacheFile]:
        """Remove all entries and drafts, and return the entries."""
        entries = self.entries()
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        self._remove_drafts(older_than=float("-inf"))
        self._set_tally(0)
        return entries

    def _remove_drafts(self, older_than: float) -> None:
        for draft in _files(self.path / "drafts", _DRAFT):
            if time.time() - draft.used > older_than:
                with contextlib.suppress(OSError):
                    draft.path.unlink()

    def _tally(self) -> BinaryIO:
        return open(self.path / "tally", "ab", buffering=0, opener=_open_plain)

    def _may_be_full(self, added: int) -> bool:
        with contextlib.suppress(OSError), self._tally() as file:
            before = os.fstat(file.fileno()).st_size * _BLOCK
            file.write(bytes(added // _BLOCK))
            # An empty tally may be one that was lost.
            return not before or os.fstat(file.fileno()).st_size * _BLOCK > self.limit
        return True

    def _trim(self) -> None:
        entries = sorted(self.entries())
        total = sum(entry.size for entry in entries)
        goal = self.limit * _LEFT_AFTER_TRIMMING if total > self.limit else total
        for entry in entries[:-1]:
            if total <= goal:
                break
            with contextlib.suppress(OSError):
                entry.path.unlink(missing_ok=True)
                total -= entry.size
        self._set_tally(total)

    def _set_tally(self, total: int) -> None:
        with contextlib.suppress(OSError), self._tally() as file:
            file.truncate(total // _BLOCK)


def _header(name: str, content: bytes) -> bytes:
    """The length and a digest. The digest covers the name, so a renamed entry counts as corrupt."""
    digest = hashlib.sha256(name.encode() + content).digest()
    return len(content).to_bytes(_LENGTH_BYTES, "little") + digest


def _open_plain(path: str, flags: int) -> int:
    return os.open(path, flags | _PLAIN_FILE, 0o600)


def _rounded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _exposure(status: os.stat_result) -> str | None:
    """Why another user could have written this file, or `None`. On Windows `stat` cannot tell."""
    if not hasattr(os, "geteuid"):
        return None
    if status.st_uid != os.geteuid():
        return "belongs to another user"
    return "can be written by other users" if status.st_mode & 0o022 else None


def _require_private(folder: Path) -> None:
    status = folder.lstat()
    problem = _exposure(status) if stat.S_ISDIR(status.st_mode) else "is a file or a link"
    if problem:
        raise PermissionError(f"{folder} {problem}")


def _files(folder: Path, pattern: re.Pattern[str]) -> list[CacheFile]:
    """The files whose names match the cache's own pattern. No others are ever removed."""
    try:
        _require_private(folder)
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    found = []
    for name in filter(pattern.fullmatch, names):
        with contextlib.suppress(OSError):
            status = (folder / name).lstat()
            if stat.S_ISREG(status.st_mode):
                found.append(CacheFile(status.st_mtime, _rounded(status.st_size), folder / name))
    return found


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file, so that a concurrent reader sees all of the old content or all of the new."""
    draft = path.parent / f".{os.urandom(8).hex()}.draft"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
