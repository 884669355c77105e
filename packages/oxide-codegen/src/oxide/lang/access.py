"""The annotations of arrays, widened for mypy.

A dataclass's field or a helper's parameter may have one, and on the host it then holds an array of
any library. The union with `Any` lets that in, and each use must still suit the annotation.
"""

from typing import Any, TypeAlias

from oxide.codegen.frontend import markers

# mypy takes this name as true. With `TYPE_CHECKING`, jedi would see unions and offer no members.
MYPY = False

if MYPY:
    Array: TypeAlias = markers.Array[markers.Element] | Any
    Disjoint: TypeAlias = markers.Disjoint[markers.Element] | Any
    Mut: TypeAlias = markers.Mut[markers.Element] | Any
else:
    Array = markers.Array
    Disjoint = markers.Disjoint
    Mut = markers.Mut
