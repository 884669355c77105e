"""Prefix scans by any monoid, in one pass over memory and with the same bits on every run.

The variants `waves` and `warps` are `single_pass_scan` and `warp_per_row_scan`, in `rows`. `blocks`
and `teams` are `column_scan` and `split_column_scan`, in `columns`.
"""
