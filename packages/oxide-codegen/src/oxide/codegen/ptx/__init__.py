"""The GPU back end: Oxide's IR to PTX."""

from oxide.codegen.ptx.cpp import link_libraries
from oxide.codegen.ptx.emit import emit, emit_function, files_read, identity
from oxide.codegen.ptx.user_templates import Template, refusal, templates

__all__ = [
    "Template",
    "emit",
    "emit_function",
    "files_read",
    "identity",
    "link_libraries",
    "refusal",
    "templates",
]
