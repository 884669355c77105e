"""Prefix scans by any monoid, in one pass over memory and with the same bits on every run.

| Variant | Kernel |
|---|---|
| `waves` | `rows.single_pass_scan` |
| `warps` | `rows.warp_per_row_scan` |
| `blocks` | `columns.column_scan` |
| `teams` | `columns.split_column_scan` |
"""
