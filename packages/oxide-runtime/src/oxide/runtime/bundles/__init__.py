"""Files of prebuilt kernels. For a quick start, only `bundle.py` is imported until one loads."""
