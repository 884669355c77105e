"""What the kernel is being compiled for. Every answer is a constant."""

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import compiling_for
from oxide.codegen.target import FEATURES


class Target:
    """The class of `ox.target`."""

    @property
    def arch(self) -> str:
        """The GPU architecture, or the one that the CPU device models: `"sm_90a"`."""
        return compiling_for().architecture.name  # type: ignore[no-any-return]

    @property
    def is_gpu(self) -> bool:
        """False on the CPU device."""
        return compiling_for().is_gpu  # type: ignore[no-any-return]

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that a block can have."""
        return compiling_for().architecture.max_shared_bytes  # type: ignore[no-any-return]

    def has(self, feature: str) -> bool:
        """Whether the chip has a feature such as `"tma"`. An unknown one is a `CompileError`."""
        if feature not in FEATURES:
            raise CompileError(f"there is no feature {feature!r}", f"choose from {_FEATURE_LIST}")
        return feature in compiling_for().architecture.features

    def require(self, feature: str) -> None:
        """Raise `CompileError` unless the chip has `feature`."""
        if not self.has(feature):
            raise CompileError(
                f"this needs {feature}, which {self.arch} lacks",
                f"give other chips another path, under `if ox.target.has({feature!r})`",
            )


_FEATURE_LIST = ", ".join(sorted(FEATURES))

target = Target()
"""What the kernel is being compiled for."""
