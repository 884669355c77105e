"""Warns of barriers that some threads skip."""

import warnings

from oxide import ir
from oxide.codegen.errors import DivergenceWarning


def warn_of_divergence(kernel: ir.Kernel) -> None:
    """Warn once for each of the user's lines, however many barriers it stands for."""
    warned = set()
    for barrier, cause in ir.analysis.divergent_barriers(kernel).items():
        assert barrier.location is not None
        assert cause.location is not None
        place, parting = barrier.location.for_user(), cause.location.for_user()
        if place[:2] not in warned:
            warned.add(place[:2])
            members = "threads of a block" if barrier.name == "gpu.barrier" else "blocks"
            warnings.warn_explicit(
                f"in kernel {kernel.name}, only some {members} may reach the barrier at"
                f" {place.file}:{place.line}, since they part at {parting.file}:{parting.line};"
                " move the barrier to where all of them pass",
                DivergenceWarning,
                place.file,
                place.line,
            )
