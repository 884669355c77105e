"""Tells PyInstaller what a frozen program needs of this package, by an entry point."""

from pathlib import Path


def hook_dirs() -> list[str]:
    return [str(Path(__file__).parent)]
