"""Matrix products: Hopper's tensor cores where they apply, and a tiled kernel for all else."""
