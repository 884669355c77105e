"""A tuning's result, and its JSON file. With one file each, processes share a folder with no lock.

The files are the user's data. Every later release must read version 1, as docs/tuning.md has it.
"""

import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from oxide.codegen.cache_folder import write_atomically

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
        """The positions of the trials, fastest first, with skipped ones last."""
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


FORMAT = "oxide-tuning"
VERSION = 1

_LONGEST_NAME = 64


def path_of(kernel: str, key: str) -> Path | None:
    """The path of a tuning's file, or `None` if there is no home directory to put it in."""
    if not (folder := os.environ.get("OXIDE_TUNING_DIR")):
        if root := os.environ.get("OXIDE_CACHE_DIR"):
            folder = os.path.join(root, FORMAT)
        else:
            import platformdirs

            try:
                folder = os.path.join(platformdirs.user_data_dir("oxide"), "tuning")
            except (KeyError, OSError, RuntimeError):
                return None
    if (folder := os.path.expanduser(folder)).startswith("~"):
        return None
    name = re.sub(r"\W", "_", kernel, flags=re.ASCII)[:_LONGEST_NAME]
    return Path(folder, f"{name}-{key}.json")


def load(path: Path, key: str, configs: Sequence[Mapping[str, Any]]) -> Tuning | None:
    """The tuning in a file, or `None` if that is missing, damaged, too new or for another key."""
    try:
        saved = _document(path)
        if (saved["format"], saved["version"], saved["key"]) != (FORMAT, VERSION, key):
            return None
        trials = tuple(_trial(*pair) for pair in zip(configs, saved["trials"], strict=True))
        sizes = {name: tuple(size) for name, size in saved["sizes"].items()}
        tuning = Tuning(saved["kernel"], saved["device"], sizes, trials, path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
    return tuning if any(trial.seconds is not None for trial in trials) else None


def save(path: Path, key: str, tuning: Tuning) -> Tuning:
    """Write the file whole, and return the tuning with its path. A failure is only a warning."""
    trials = [
        {"config": label(config)}
        | ({"skipped": skipped} if seconds is None else {"seconds": seconds})
        for config, seconds, skipped in tuning.trials
    ]
    document = {
        **{"format": FORMAT, "version": VERSION, "key": key},
        **{"kernel": tuning.kernel, "device": tuning.device, "sizes": dict(tuning.sizes)},
        "trials": trials,
    }
    try:
        version = _document(path).get("version")
        if isinstance(version, int | float) and version > VERSION:
            raise FileExistsError(f"{path} is of version {version}, from a later release")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f"{json.dumps(document, indent=2)}\n".encode())
    except OSError as error:
        problem = f"the tuning of kernel {tuning.kernel} is not saved: {error}"
        warnings.warn(f"{problem}; set OXIDE_TUNING_DIR", RuntimeWarning, stacklevel=1)
        return tuning
    return dataclasses.replace(tuning, path=path)


def _document(path: Path) -> dict[str, Any]:
    """Empty for a missing or damaged file. An unreadable one may be intact, and raises."""
    try:
        document = json.loads(path.read_bytes()) if path.is_file() else None
    except (FileNotFoundError, ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _trial(config: Mapping[str, Any], saved: Any) -> Trial:
    if saved["config"] != label(config):
        raise ValueError("another configuration")
    if "seconds" not in saved:
        return Trial(config, skipped=str(saved["skipped"]))
    if not 0 <= saved["seconds"] < math.inf:
        raise ValueError("not a time")
    return Trial(config, float(saved["seconds"]))
