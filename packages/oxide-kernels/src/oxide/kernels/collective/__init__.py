"""What the families share inside their kernels: tile loads and stores, monoids and reductions."""
