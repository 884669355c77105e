"""The evaluation of each kind of AST node."""
