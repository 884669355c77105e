"""The frontend: a partial evaluator that turns a Python function and a signature into IR.

It interprets the function's AST. Every expression evaluates either to a Python constant or to a
typed run-time value, for which IR is emitted, and every call is inlined. Generics, closures,
generators and compile-time branches all follow from that.

Start with `values` (what an expression evaluates to), `context` (the evaluator's state) and
`evaluator` (the entry point). Code "in the kernel language" is ordinary Python that the frontend
inlines, as it does a user's; a *handler* is Python that runs at compile time and emits IR.
"""
