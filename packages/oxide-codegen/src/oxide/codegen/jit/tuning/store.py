"""Saved tunings: a JSON file for each, so that processes share a folder with no lock.

The files are the user's data. Every later release must read version 1, as docs/tuning.md has it.
"""

import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oxide.codegen.jit.publishing import publish
from oxide.codegen.jit.tuning.results import Trial, Tuning, label

FORMAT = "oxide-tuning"
VERSION = 1

_LONGEST_NAME = 64


def path_of(kernel: str, key: str) -> Path | None:
    """Where a tuning belongs, unless there is no home directory to put it in."""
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
    """The tuning in a file, or `None` if that is missing, damaged, another's or too new."""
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
        publish(path, f"{json.dumps(document, indent=2)}\n".encode())
    except OSError as error:
        problem = f"the tuning of kernel {tuning.kernel} is not saved: {error}"
        warnings.warn(f"{problem}; set OXIDE_TUNING_DIR", RuntimeWarning, stacklevel=1)
        return tuning
    return dataclasses.replace(tuning, path=path)


def _document(path: Path) -> dict[str, Any]:
    """Empty for a missing or damaged file. One that cannot be read may be sound, so that raises."""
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
