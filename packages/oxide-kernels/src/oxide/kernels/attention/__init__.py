"""FlashAttention: `api` checks the arguments, `heuristics` lists the variants, and `sm90`, `sm80`
and `simt` have their kernels, which share the online `softmax` and the `schedulers`."""
