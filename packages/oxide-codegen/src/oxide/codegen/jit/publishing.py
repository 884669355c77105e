"""Replaces a file that other processes may be reading."""

import os
from pathlib import Path


def publish(path: Path, data: bytes) -> None:
    """A service that loads the file meanwhile sees all of the old one, or all of the new."""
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
