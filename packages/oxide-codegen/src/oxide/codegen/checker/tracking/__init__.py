"""The checker as it runs beside a kernel. All of this is in the kernel language.

Every access is stamped with its agent and a time. Each thread has a clock that says, for every
agent, up to what time that one's accesses are ordered before its own. Barriers and atomics pass
clocks on. Two accesses race if they conflict, and the later one's clock does not cover the earlier.
"""
