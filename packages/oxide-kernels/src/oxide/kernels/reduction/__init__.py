"""Sums of a whole array, or along some of its axes."""
