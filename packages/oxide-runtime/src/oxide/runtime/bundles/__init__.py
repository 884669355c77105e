"""Files of prebuilt kernels. Only `bundle.py` is imported before one is loaded."""
