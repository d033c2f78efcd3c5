"""Imports the user's modules from an attempt's own copy of them."""

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from rayreduce.tasks.code.ownership import root_of_name
from rayreduce.tasks.code.pickling import Copy
from rayreduce.tasks.code.sources import ModuleSource

Imported = dict[str, tuple[ModuleSource, ModuleType]]


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves a module from its copy in the job's pickle, and anything else from its source."""

    def __init__(self, copy: Copy, sources: Mapping[str, ModuleSource], kept: Imported) -> None:
        """The `kept` modules are reused, unless their source has changed."""
        self.from_source: Imported = {}
        self._copy, self._sources, self._kept = copy, sources, kept
        self._packages = {name[:at] for name in sources for at, c in enumerate(name) if c == "."}
        self._served: list[str] = []
        self._is_loaded = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            with suppress(ValueError):  # the job may have replaced `sys.meta_path`
                sys.meta_path.remove(self)
            for name in self._served:
                sys.modules.pop(name, None)

    def loaded(self) -> None:
        """Call this after unpickling. The copy then replaces the modules imported meanwhile."""
        self._is_loaded = True
        for cls in self._copy.classes:  # including a class that the driver has since redefined
            if cls.__name__ == cls.__qualname__ and cls.__module__ in self._copy.modules:
                vars(self._copy.modules[cls.__module__]).setdefault(cls.__name__, cls)
        for name in self._copy.modules.keys() & self._served & sys.modules.keys():
            self._serve_copy(sys.modules[name])

    def serves(self, name: str) -> bool:
        return name in self._sources or name in self._packages or name in self._copy.modules

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._sources:
            file = self._sources[name][0]
            folders = [os.path.dirname(file)] if file.endswith("/__init__.py") else None
            return importlib.util.spec_from_file_location(
                name, file, loader=self, submodule_search_locations=folders
            )
        is_package = name in self._packages
        return ModuleSpec(name, self, is_package=is_package) if self.serves(name) else None

    def exec_module(self, module: ModuleType) -> None:
        self._served.append(name := module.__name__)
        is_whole = self._is_loaded and name in self._copy.whole
        if name in self._sources and not is_whole:
            source = ModuleSource(*self._sources[name])
            if name in self._kept and self._kept[name][0] == source:
                module = sys.modules[name] = self._kept[name][1]
            else:
                _bind_submodules(module)
                self._copy.code.append(source.run(module, self._copy))
            self.from_source[name] = source, module
        if self._is_loaded and name in self._copy.modules:
            self._serve_copy(module)

    def _serve_copy(self, imported: ModuleType) -> None:
        """Merge a freshly imported module with its pickled copy, whose values win.

        The source ran in a separate module because other threads may be using the copy.
        """
        copy = sys.modules[imported.__name__] = self._copy.modules[imported.__name__]
        pickled = {name: value for name, value in vars(copy).copy().items() if name[:2] != "__"}
        vars(imported).update(pickled)
        for name, value in vars(imported).items():
            if name not in vars(copy) or name in ("__spec__", "__loader__"):
                vars(copy)[name] = value


def _bind_submodules(package: ModuleType) -> None:
    """Set a package's already imported submodules as its attributes.

    Compiled modules outlast an attempt, and Python binds them only on their first import.
    """
    for name, module in sys.modules.copy().items() if hasattr(package, "__path__") else ():
        parent, _, child = name.rpartition(".")
        if parent == package.__name__:
            setattr(package, child, module)


def is_users_module(name: str) -> bool:
    """Whether importing it would run the user's own code, rather than a library's."""
    package = name.partition(".")[0]
    importers = (finder for finder in sys.meta_path if isinstance(finder, Importer))
    return any(each.serves(package) for each in importers) or bool(root_of_name(package))
