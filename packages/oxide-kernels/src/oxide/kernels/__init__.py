"""Tuned kernels behind NumPy's names: `import oxide.kernels as ok`."""

from oxide.kernels.calling import variants
from oxide.kernels.matmul.dispatch import matmul
from oxide.kernels.reduction.dispatch import sum
from oxide.kernels.scan.dispatch import cumprod, cumsum, scan

__all__ = ["cumprod", "cumsum", "matmul", "scan", "sum", "variants"]
