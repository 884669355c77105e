"""Stable sorts: a merge sort for rows that fit a CTA, and a radix sort for the rest."""
