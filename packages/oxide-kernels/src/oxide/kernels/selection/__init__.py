"""Stream compaction, gathers and binary search."""
