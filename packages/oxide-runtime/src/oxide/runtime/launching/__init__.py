"""From a call of a kernel to work on a device."""
