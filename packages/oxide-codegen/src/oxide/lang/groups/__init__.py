"""The groups that threads work in: tile, warp, warpgroup, block, cluster and grid."""
