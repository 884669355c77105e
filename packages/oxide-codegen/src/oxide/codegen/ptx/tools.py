"""Finds NVIDIA's programs, none of which Oxide needs."""

import importlib.util
import os
import shutil
from pathlib import Path

_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")


def find_tools(name: str) -> list[str]:
    """The program on `PATH`, then those in NVIDIA's wheels, then in the toolkit of `CUDA_HOME`."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or ()
    folders = [folder for root in roots for folder in sorted(Path(root).glob("cu*/bin"))]
    folders += [Path(home, "bin") for home in map(os.environ.get, _TOOLKIT_VARIABLES) if home]
    found = [shutil.which(name), *(shutil.which(name, path=folder) for folder in folders)]
    return [path for path in dict.fromkeys(found) if path]
