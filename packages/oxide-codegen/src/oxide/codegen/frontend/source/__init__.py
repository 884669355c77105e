"""Recovers the AST of a live function, and analyses its scopes and liveness."""
