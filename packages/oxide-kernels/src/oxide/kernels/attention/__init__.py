"""FlashAttention: the kernels `sm90`, `sm80` and `simt` share `softmax` and the `schedulers`."""
