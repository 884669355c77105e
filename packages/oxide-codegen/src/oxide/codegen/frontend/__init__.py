"""The frontend: a partial evaluator that turns a Python function and a signature into IR.

docs/architecture.md explains it. Start with `values`, `context` and `evaluator`, the entry point.
Code "in the kernel language" is ordinary Python that the frontend inlines, as it does a user's; a
*handler* is Python that runs at compile time and emits IR.
"""
