"""The best `k` elements along an axis."""
