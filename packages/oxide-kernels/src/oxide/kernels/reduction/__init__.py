"""Reductions. `functions` and `custom` choose a monoid, and `dispatch` the kernel that folds it."""
