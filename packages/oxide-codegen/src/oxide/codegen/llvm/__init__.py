"""The lowering to LLVM that both back ends share. It writes text, as `llvmlite.ir` is slow."""
