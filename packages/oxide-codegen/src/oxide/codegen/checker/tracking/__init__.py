"""The happens-before race detector that runs beside a kernel, written in the kernel language.

An *agent* is a thread, or a piece of asynchronous hardware that works for one. Every access is
stamped with its agent and that agent's *epoch*, or logical time. Each thread's vector clock gives,
for every agent, the last epoch that happens before the thread's next access. Barriers and atomics
pass clocks between threads. Two accesses race if they conflict and the later one's clock does not
cover the earlier one's epoch. `state` has the data structures, and `accesses` the race check.
"""
