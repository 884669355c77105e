"""Matrix products on the tensor cores: a warp's `mma.sync`, and a warpgroup's wgmma."""
