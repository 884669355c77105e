"""The public array interface: `DeviceArray`, the functions that make one, and copies."""
