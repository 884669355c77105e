"""Symmetric quantisation to 8 and 4 bits, and back."""
