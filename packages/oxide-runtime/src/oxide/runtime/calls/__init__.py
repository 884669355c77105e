"""How a call's arguments are checked and converted, alike for compiled and prebuilt kernels."""
