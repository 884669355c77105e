"""The CPU back end: Oxide's IR to native code that runs a grid with a GPU's semantics."""

from oxide.codegen.cpu.emit import emit, identity

__all__ = ["emit", "identity"]
