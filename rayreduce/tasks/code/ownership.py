"""Tells the user's own modules from installed ones."""

import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any


def import_root(module: ModuleType) -> Path | None:
    """The folder from which one of the user's modules was imported. None if it is installed."""
    return _root_of_globals(getattr(module, "__dict__", {}))


def root_of_name(name: str) -> Path | None:
    """Like `import_root`, for a module that may not be imported yet. Its top package decides."""
    name = name.partition(".")[0]
    if not name or name in sys.stdlib_module_names:
        return None
    if name in sys.modules:
        namespace = getattr(sys.modules[name], "__dict__", {})
        file, folders = namespace.get("__file__"), namespace.get("__path__")
    elif spec := PathFinder.find_spec(name):
        file, folders = spec.origin, spec.submodule_search_locations
    else:
        return None
    if not file and folders:  # a folder with no __init__.py
        file = os.path.join(next(iter(folders)), "__init__.py")
    return _root_of(file, name) if file else None


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the user's own code."""
    return _root_of_globals(namespace) is not None


def runs_users_code(frame: FrameType | None) -> bool:
    """Whether the user's code is anywhere on the stack that ends in `frame`."""
    while frame and not is_users(frame.f_globals):
        frame = frame.f_back
    return frame is not None


def _root_of_globals(namespace: Mapping[str, Any]) -> Path | None:
    name, file, spec = map(namespace.get, ("__name__", "__file__", "__spec__"))
    if name == "__main__" and not (file and os.path.isfile(file)):
        return Path.cwd()  # a notebook, or a prompt
    name = getattr(spec, "name", name)
    return _root_of(file, name) if isinstance(file, str) and isinstance(name, str) else None


@cache
def _root_of(file: str, name: str) -> Path | None:
    if not file.endswith(".py") or name.partition(".")[0] == "rayreduce":
        return None
    if os.path.abspath(file).startswith(_libraries()):
        return None
    path = Path(file).absolute()
    depth = name.count(".") + (path.stem == "__init__")
    root = path.parents[min(depth, len(path.parents) - 1)]
    return None if any(root.glob("*.dist-info")) else root


@cache
def _libraries() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)
