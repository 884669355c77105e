"""Softmax, RMSNorm and LayerNorm: each reduces a row by a monoid, and then rescales the row."""
