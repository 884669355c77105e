"""What a tuning found."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Trial(NamedTuple):
    """One configuration, with the `seconds` of one launch, or the reason it was `skipped`."""

    config: Mapping[str, Any]
    seconds: float | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Tuning:
    """A kernel's trials for one signature, device and bucket of sizes. It prints as a table.

    Attributes:
        kernel: The kernel's name.
        device: The device's name.
        sizes: The bucket: each size, rounded up to a power of two.
        trials: One for each configuration, in their order.
        path: The file that it is saved in, if there is one. Delete that to tune again.
    """

    kernel: str
    device: str
    sizes: Mapping[str, tuple[int, ...]]
    trials: tuple[Trial, ...]
    path: Path | None = None

    @property
    def best(self) -> dict[str, Any]:
        """The fastest configuration."""
        return dict(self.trials[self._ranking()[0]].config)

    def _ranking(self) -> list[int]:
        """The fastest first, and those with no time last."""
        times = [trial.seconds for trial in self.trials]
        return sorted(range(len(times)), key=lambda at: (times[at] is None, times[at] or 0.0))

    def __str__(self) -> str:
        sizes = "".join(f", {name} up to {'x'.join(map(str, n))}" for name, n in self.sizes.items())
        labels = [label(trial.config) for trial in self.trials]
        lines, width = [f"{self.kernel} on {self.device}{sizes}"], max(map(len, labels))
        for place, at in enumerate(self._ranking()):
            _, seconds, skipped = self.trials[at]
            outcome = f"skipped: {skipped}" if seconds is None else f"{seconds * 1e6:10.2f} us"
            lines.append(f"{' ' if place else '*'} {labels[at]:{width}}  {outcome}")
        return "\n".join(lines)


def label(config: Mapping[str, Any]) -> str:
    """A configuration as text that is the same in every process."""
    return ", ".join(f"{name}={_ADDRESS.sub('', repr(value))}" for name, value in config.items())
