"""Matrix products: `dispatch` applies NumPy's rules, `choice` ranks the `methods`, and those
launch the kernels in `hopper`, `warps`, `tiled` and `thin`."""
