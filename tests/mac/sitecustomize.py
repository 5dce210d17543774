"""Gives the tests a Mac's defaults on Linux: the trial is on, and plans are for Metal on 16 GB.

    PYTHONPATH="$PWD/tests/mac" scripts/test.sh

Python imports this file at start-up, so child processes get it too. Only this project's code and tests see a Mac.
MLX, mlx-lm and every other library see the real machine, and all arithmetic stays on the CPU.
"""

import sys
from importlib.machinery import ExtensionFileLoader, PathFinder
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[2]
OURS = tuple(f"{ROOT / name}/" for name in ("mlx_dataprep", "tests"))
DEVICE = {"device_name": "Apple M4", "memory_size": 16 * 2**30, "max_recommended_working_set_size": 12_713_115_648}


def for_our_code(pretended, real):
    def call(*arguments):
        return (pretended if sys._getframe(1).f_code.co_filename.startswith(OURS) else real)(*arguments)

    return call


class MacSystem(ModuleType):
    def __reduce__(self):  # the datasets library pickles `sys`
        return __import__, ("sys",)

    platform = property(
        for_our_code(lambda _: "darwin", lambda module: vars(module)["platform"]),
        lambda module, name: None,  # a test that sets it gets a Mac all the same
    )


class MacLoader(ExtensionFileLoader):
    def exec_module(self, mx):
        super().exec_module(mx)
        default = [mx.gpu]
        mx.metal.is_available = for_our_code(lambda: True, mx.metal.is_available)
        mx.device_info = for_our_code(lambda *_: DEVICE, mx.device_info)
        mx.default_device = for_our_code(lambda: default[-1], mx.default_device)
        mx.set_default_device = for_our_code(default.append, mx.set_default_device)


class MacFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == "mlx.core" else None
        if spec:
            spec.loader = MacLoader(name, spec.origin)
        return spec


if sys.platform != "darwin":
    sys.__class__ = MacSystem
    sys.meta_path.insert(0, MacFinder)
