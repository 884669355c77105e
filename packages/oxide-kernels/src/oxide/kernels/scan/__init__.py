"""Prefix scans by any monoid, in one pass over memory and with the same bits on every run.

The variants `waves`, `warps` and `cluster` are `single_pass_scan`, `warp_per_row_scan` and
`cluster_per_row_scan`, in `rows`. `blocks` is `column_scan`, and `teams` and `half_teams` are
`split_column_scan`, in `columns`.
"""
