"""What the compiler reads as it runs: the source that kernels inline, LLVM's text and libdevice."""

import site
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, get_all_package_paths

module_collection_mode = dict.fromkeys(("oxide", "contextlib", "functools"), "pyz+py")
datas = collect_data_files("oxide.codegen", includes=["**/*.ll"])

# cuda-pathfinder looks for NVIDIA's wheels in the frozen program's own site-packages.
_packages = Path(site.getsitepackages(["."])[-1])
for _wheels in map(Path, get_all_package_paths("nvidia")):
    for _library in _wheels.glob("*/nvvm/libdevice/*.bc"):
        datas.append((str(_library), str(_packages / _library.parent.relative_to(_wheels.parent))))
