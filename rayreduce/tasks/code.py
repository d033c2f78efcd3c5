"""Takes the user's code from the driver to a task.

Functions and classes from the user's own modules are pickled by value, so a task runs just what
the driver has loaded, with its globals as they stand. The modules beside them go along as source,
for what is imported later or by name. Installed packages must be on every node.
"""

import importlib.abc
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rayreduce.errors import RayReduceError
from rayreduce.sizes import MiB, format_size
from rayreduce.tasks.pickling import dumps, import_root, loaded, native_classes

MAX_SOURCE_BYTES = 128 * MiB


@dataclass(frozen=True)
class Code:
    pickled: bytes
    sources: dict[str, tuple[str, bytes]]
    """By module name, its path on the driver and its text."""


def capture(subject: object) -> Code:
    pickled, roots = dumps(subject)
    sources, size = {}, 0
    for root in reversed(roots):
        for name, path in _modules(root):
            sources[name] = (str(path), path.read_bytes())
            if (size := size + len(sources[name][1])) > MAX_SOURCE_BYTES:
                raise RayReduceError(
                    f"The Python modules in {root} exceed {format_size(MAX_SOURCE_BYTES)}. "
                    "Move the job to a folder of its own, and install its libraries."
                )
    return Code(pickled, sources)


@contextmanager
def restored(code: Code) -> Iterator[Any]:
    """A fresh copy of what was captured. Its modules can be imported until the block ends."""
    importer = _Importer(code.sources)
    sys.meta_path.insert(0, importer)
    try:
        with loaded(code.pickled) as (subject, classes):
            importer.name_classes(classes)
            yield subject
    finally:
        sys.meta_path.remove(importer)
        importer.forget()


def _modules(folder: Path, package: str = "") -> Iterator[tuple[str, Path]]:
    """The modules in `folder`, in its packages, and in plain folders that were imported from."""
    for path in sorted(folder.iterdir()):
        name = package + path.stem
        if name == "rayreduce" or not path.stem.isidentifier() or not os.access(path, os.R_OK):
            continue
        if not package and (name in sys.stdlib_module_names or _is_installed(name)):
            continue
        if path.suffix == ".py" and path.is_file():
            yield name.removesuffix(".__init__"), path
        elif not path.suffix and path.is_dir() and not path.is_symlink():
            imported = str(path) in getattr(sys.modules.get(name), "__path__", ())
            if imported or (path / "__init__.py").is_file():
                yield from _modules(path, f"{name}.")


def _is_installed(name: str) -> bool:
    module = sys.modules.get(name)
    return bool(getattr(module, "__file__", None)) and not (module and import_root(module))


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the user's modules from the job's own copy of them."""

    def __init__(self, sources: dict[str, tuple[str, bytes]]) -> None:
        self._sources = sources
        self._packages = {name[:at] for name in sources for at, c in enumerate(name) if c == "."}
        self._classes: dict[str, dict[str, type]] = {}
        self._imported: list[str] = []
        for path, text in sources.values():  # for tracebacks on nodes that lack the file
            linecache.cache[path] = (partial(importlib.util.decode_source, text),)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._sources:
            file = self._sources[name][0]
            folders = [os.path.dirname(file)] if file.endswith("/__init__.py") else None
            return importlib.util.spec_from_file_location(
                name, file, loader=self, submodule_search_locations=folders
            )
        return ModuleSpec(name, self, is_package=True) if name in self._packages else None

    def exec_module(self, module: ModuleType) -> None:
        self._imported.append(name := module.__name__)
        if name in self._sources:
            path, text = self._sources[name]
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        vars(module).update(self._classes.get(name, {}))

    def name_classes(self, classes: list[type]) -> None:
        """Put copied classes where pickle looks them up, so that their instances pickle fast."""
        for cls in classes:
            if cls not in native_classes and cls.__name__ == cls.__qualname__:
                self._classes.setdefault(cls.__module__, {})[cls.__name__] = cls
        for name in {"__main__", *self._imported} & self._classes.keys():
            vars(sys.modules[name]).update(self._classes[name])

    def forget(self) -> None:
        for name in self._imported:
            sys.modules.pop(name, None)
        for name in self._classes.get("__main__", ()):
            vars(sys.modules["__main__"]).pop(name, None)
