"""The lowering from Oxide's IR to LLVM's that both back ends share.

It writes LLVM's text directly, which is several times faster than building `llvmlite.ir` objects.
"""
