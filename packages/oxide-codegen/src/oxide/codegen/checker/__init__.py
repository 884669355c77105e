"""The race checker's back end: the CPU back end, with every access and barrier instrumented.

`analysis` numbers the access sites, and `lowering` and `iterations` insert calls to the race
detector in `tracking/`, which `routines` and `emit` compile to a native library. The CPU models of
hardware features describe their ordering through `hooks`.
"""
