"""`load`, and the bundle that it returns."""

import os
from collections.abc import Iterator
from typing import Any

from oxide.runtime.errors import BundleError

_NAMES_SHOWN = 8


def load(path: str | os.PathLike[str]) -> "Bundle":
    """Read a bundle that `ox.build` or `oxide build` wrote. This starts no device.

    A launch runs the file's machine code, so load only what you would trust as a library.

    Raises:
        BundleError: The file is not a bundle, or is damaged, over 256 MiB or too new.
        OSError: The file cannot be read.
    """
    from oxide.runtime.bundles.container import read_file

    name = os.fspath(path)
    try:
        return Bundle(read_file(name))
    except BundleError as error:
        raise BundleError(f"cannot load {name}: {error}") from None


class Bundle:
    """Prebuilt kernels and functions, by name: `bundle.saxpy` or `bundle["saxpy"]`.

    Iterating gives their names. `rt.load` makes one from a file, and `Bundle(data)` from a file's
    bytes, raising `BundleError` likewise. It pickles as those bytes.
    """

    def __init__(self, data: bytes) -> None:
        from oxide.runtime.bundles.function import BundledFunction
        from oxide.runtime.bundles.kernel import BundledKernel
        from oxide.runtime.bundles.manifest import StoredKernel, read_bundle

        self._data = bytes(memoryview(data))
        self._kernels: dict[str, Any] = {
            stored.reader.kernel: BundledKernel(stored, self)
            if isinstance(stored, StoredKernel)
            else BundledFunction(stored, self)
            for stored in read_bundle(self._data)
        }

    def __getitem__(self, name: str) -> Any:
        """Return a `BundledKernel` or a `BundledFunction`. Raises `KeyError`."""
        if name not in self._kernels:
            raise KeyError(f"the bundle has no kernel {name!r}; it has {', '.join(self)}")
        return self._kernels[name]

    def __getattr__(self, name: str) -> Any:
        kernels: dict[str, Any] = vars(self).get("_kernels", {})
        if name not in kernels:
            raise AttributeError(f"the bundle has no kernel {name!r}; it has {', '.join(kernels)}")
        return kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._kernels]

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundle, (self._data,)

    def __repr__(self) -> str:
        names = [*vars(self).get("_kernels", ())]  # A traceback may show one that was refused.
        if len(names) > _NAMES_SHOWN:
            names[_NAMES_SHOWN:] = [f"and {len(names) - _NAMES_SHOWN} more"]
        return f"<Bundle of {', '.join(names) or 'no kernels'}>"
