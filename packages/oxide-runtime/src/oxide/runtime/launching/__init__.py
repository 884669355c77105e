"""From a call of a kernel to work on a device. Each module imports only those listed after it.

- `routine`, `launch`: the public classes.
- `prepared`: a launch whose image and geometry are chosen. `checked`: one under the race checker.
- `submission`, `staging`: the general path, which takes any arrays on any stream.
- `fast_path`: compiles a `plan` into a function that skips the general path.
- `loaded_kernel`, with `packing` and `geometry`: one image on one device.
- `provider`: the interface to the JIT and to bundles, which supply the images.
"""
