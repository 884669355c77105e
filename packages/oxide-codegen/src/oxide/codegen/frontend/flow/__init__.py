"""SSA construction for run-time control flow: joins, loops, recursion, and splitting on unions."""
