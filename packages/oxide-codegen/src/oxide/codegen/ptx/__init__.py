"""The GPU back end: Oxide's IR to PTX."""

from oxide.codegen.ptx.emit import emit, identity

__all__ = ["emit", "identity"]
