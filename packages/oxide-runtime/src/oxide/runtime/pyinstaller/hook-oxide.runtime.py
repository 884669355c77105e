"""The runtime's PTX, and the modules that it imports by name."""

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

datas = collect_data_files("oxide.runtime", includes=["**/*.ptx"])
# The bindings' extension modules import one another from C, where PyInstaller cannot see it.
hiddenimports = ["llvmlite.binding", "cuda.pathfinder", *collect_submodules("cuda.bindings")]
