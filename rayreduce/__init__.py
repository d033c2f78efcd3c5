"""Hadoop MapReduce in Python, on Ray and Arrow.

The public names are listed in `__init__.pyi` and load on first use, so that a small job never
pays for importing Ray.
"""

import sys
from types import ModuleType

if sys.platform == "win32":
    raise ImportError(
        "rayreduce runs on Linux and macOS. On Windows, use it inside WSL: run `wsl --install`, "
        "and install rayreduce in that Linux."
    )

import lazy_loader

# Imported eagerly, or `rayreduce.context` would be the module and not the function.
from rayreduce.context import context as context

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
sys.modules[__name__].__class__ = ModuleType  # cloudpickle refuses lazy_loader's subclass
