"""The GPU back end: Oxide's IR to PTX."""

from oxide.codegen.ptx.cpp import link_libraries
from oxide.codegen.ptx.emit import emit, emit_function, identity
from oxide.codegen.ptx.user_templates import refusal, templates

__all__ = ["emit", "emit_function", "identity", "link_libraries", "refusal", "templates"]
