"""A bundle's bytes: a header with a checksum, then named sections."""

import hashlib
import struct
from collections.abc import Mapping

from oxide.runtime.errors import BundleError

VERSION = 2
"""Covers the container, the manifest, and all of `oxide.runtime.abi` that the code relies on."""

MAX_BYTES = 256 * 2**20
_MAX_SECTIONS = 2**16

# As in PNG, the line endings make a text-mode transfer corrupt the magic, where it is noticed.
_MAGIC = b"\x89OXK\r\n\x1a\n"
_HEADER = struct.Struct("<8sII32s")  # the magic, the version, the file's size, the checksum
_SECTION = struct.Struct("<II")  # the sizes of the name and of the content, which follow


def pack(sections: Mapping[str, bytes]) -> bytes:
    """Lay out a file. Raises `BundleError` if it would be too large to load."""
    names = [name.encode() for name in sections]
    size = _HEADER.size + _SECTION.size * len(names) + sum(map(len, (*names, *sections.values())))
    check_size(size)
    body = b"".join(
        piece
        for name, content in zip(names, sections.values(), strict=True)
        for piece in (_SECTION.pack(len(name), len(content)), name, content)
    )
    return _HEADER.pack(_MAGIC, VERSION, size, hashlib.sha256(body).digest()) + body


def unpack(data: bytes) -> dict[str, bytes]:
    """Check a file, and return its sections. Raises `BundleError`."""
    size, checksum = _read_header(data)
    if len(data) < size:
        raise BundleError(f"it is truncated, with {len(data):,} of its {size:,} bytes")
    if len(data) > size:
        raise BundleError(f"it is damaged: it goes on beyond its {size:,} bytes")
    if hashlib.sha256(memoryview(data)[_HEADER.size :]).digest() != checksum:
        raise BundleError("it is damaged: the checksum does not match")

    sections: dict[str, bytes] = {}
    position = _HEADER.size
    while position < size:
        if len(sections) == _MAX_SECTIONS:
            raise BundleError(f"it has over {_MAX_SECTIONS:,} sections, which is the limit")
        try:
            name_size, content_size = _SECTION.unpack_from(data, position)
            start = position + _SECTION.size + name_size
            name = data[start - name_size : start].decode()
        except (struct.error, UnicodeDecodeError):
            raise BundleError(f"it is damaged: no section starts at byte {position:,}") from None
        position = start + content_size
        if position > size or name in sections:
            raise BundleError(f"it is damaged: section {name[:80]!r} is cut short or repeated")
        sections[name] = data[start:position]
    return sections


def read_file(path: str) -> bytes:
    """Read no more than the header allows, whatever the file's size. Raises `BundleError`."""
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
        size, _ = _read_header(header)
        return header + file.read(max(size - _HEADER.size, 0) + 1)


def check_size(size: int) -> None:
    """Raise `BundleError` for a size beyond the limit."""
    if size > MAX_BYTES:
        raise BundleError(f"it takes {size:,} bytes; the limit is {MAX_BYTES:,}")


def _read_header(data: bytes) -> tuple[int, bytes]:
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise BundleError("it is not an Oxide bundle")
    if len(data) < _HEADER.size:
        raise BundleError(f"it is truncated, with only {len(data)} bytes")
    _, version, size, checksum = _HEADER.unpack_from(data)
    if version > VERSION:
        raise BundleError(
            f"its format is version {version}, and this oxide-runtime reads up to version "
            f"{VERSION}; install a newer one"
        )
    if version < 1:
        raise BundleError("it is damaged: there is no version 0 of the format")
    check_size(size)
    return size, checksum
