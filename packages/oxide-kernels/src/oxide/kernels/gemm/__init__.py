"""The GEMM core, on which matmul, convolution and attention are built.

A GEMM computes C (M x N) from A (M x K) and B (K x N). There is one kernel for each kind of
mainloop: `sm90` (TMA and wgmma), `sm80` (`cp.async` and `mma.sync`) and `simt` (no tensor cores).
Each takes a `GemmConfig` and three components, which the compiler inlines:

- a `TileScheduler` (`schedulers`, `split_k`) says which tiles of C a CTA computes;
- an `OperandLoader` (`loaders`) brings each K tile of A and B to shared memory;
- an `Epilogue` (`epilogues`) takes the accumulators to C.

Components own shared memory and registers, so the kernel constructs them. The host passes the
class, or a `functools.partial` of it that holds its run-time arguments.

Products that no fixed tile suits have kernels with no components: `skinny`, `short_k` and `direct`.
"""
