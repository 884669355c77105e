"""Oxide's own exception classes."""


class OxideError(Exception):
    """The base of every exception class that Oxide defines."""


class LaunchError(OxideError):
    """A launch was refused before anything ran."""


class AliasError(LaunchError):
    """A `Disjoint` argument overlaps another argument, or itself."""


class CaptureError(OxideError):
    """This cannot be done while a graph is being captured."""


class DeadlockError(OxideError):
    """Threads wait for ever, or a collective is missing a member."""


class RaceError(OxideError):
    """The checker found a data race, or another misuse of memory or barriers."""


class BundleError(OxideError):
    """A file is not a bundle, or is damaged, too large or too new."""


class DeviceError(OxideError):
    """There is no such device, or its driver failed."""
