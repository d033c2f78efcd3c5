"""Takes the user's code from the driver to a task.

Functions and classes from the user's own modules are pickled by value, so a task runs just what
the driver has loaded, with its globals as they stand. The modules beside them go along as source,
for what is imported later or by name. Installed packages must be on every node.
"""

import importlib.abc
import importlib.util
import io
import linecache
import marshal
import os
import pickle
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

import cloudpickle

from rayreduce.errors import RayReduceError, brief
from rayreduce.sizes import MiB, format_size

MAX_SOURCE_BYTES = 128 * MiB

_lock = threading.Lock()  # cloudpickle's choice of modules to pickle by value is global
_native_classes: WeakSet[type] = WeakSet()


@dataclass(frozen=True)
class Code:
    pickled: bytes
    sources: dict[str, tuple[str, bytes]]
    """By module name, its path on the driver and its text."""


def capture(subject: object) -> Code:
    with _lock:
        try:
            pickled, roots = _dumps(subject, by_value=True)
        except Exception:  # say, a module that holds a lock: each slot can import its own
            pickled, roots = _dumps(subject, by_value=False)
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
        stream = pickle.Unpickler(io.BytesIO(code.pickled))
        subject = stream.load()
        importer.name_classes(stream.load())
        yield subject
    finally:
        sys.meta_path.remove(importer)
        importer.forget()


def _dumps(subject: object, *, by_value: bool) -> tuple[bytes, list[Path]]:
    pickler = _Pickler(file := io.BytesIO(), by_value)
    try:
        pickler.dump(subject)
        pickler.dump(list(pickler.classes))
    except Exception as error:
        raise RayReduceError(
            f"The job will not pickle: {error} (near {brief(pickler.latest)}). Its code travels to "
            "other processes, so make locks, connections and open files in a setup() method."
        ) from None
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue(), list(pickler.roots)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes which folders the code comes from, and which classes travel by value."""

    def __init__(self, file: io.BytesIO, by_value: bool) -> None:
        super().__init__(file)
        self._by_value = by_value
        self.registered: list[ModuleType] = []
        self.roots: dict[Path, None] = {}
        self.classes: list[type] = []
        self.latest = ""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop its file name from tracebacks
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, FunctionType | type | ModuleType):
            module = obj if isinstance(obj, ModuleType) else sys.modules.get(obj.__module__)
            if module and (root := _import_root(module)):
                self.latest = getattr(obj, "__qualname__", obj.__name__)
                self.roots[root] = None
                self._take_by_value(module)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # a lazy package
            return importlib.import_module, (obj.__name__,)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            _native_classes.add(obj)
            self.classes.append(obj)
            return (*reduced[:5], partial(_fill_class, reduced[5]))
        return reduced

    def _take_by_value(self, module: ModuleType) -> None:
        taken = module.__name__ in cloudpickle.list_registry_pickle_by_value()
        if self._by_value and not taken and module.__name__ in sys.modules:
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)


def _fill_class(fill: Callable[[type, Any], None], cls: type, state: Any) -> None:
    """In the driver, cloudpickle finds the user's own class again, and would overwrite it."""
    if cls not in _native_classes:
        fill(cls, state)


def _import_root(module: ModuleType) -> Path | None:
    """The folder from which one of the user's modules was imported. None if it is installed."""
    file = getattr(module, "__file__", None)
    if module.__name__ == "__main__" and not (file and os.path.isfile(file)):
        return Path.cwd()  # a notebook, or a prompt
    if not file or not file.endswith(".py") or module.__name__.partition(".")[0] == "rayreduce":
        return None
    return _root_of(file, module.__spec__.name if module.__spec__ else module.__name__)


@cache
def _root_of(file: str, name: str) -> Path | None:
    path = Path(file).absolute()
    depth = name.count(".") + (path.stem == "__init__")
    root = path.parents[min(depth, len(path.parents) - 1)]
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    installed = any(map(path.is_relative_to, libraries)) or any(root.glob("*.dist-info"))
    return None if installed else root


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
    return bool(getattr(module, "__file__", None)) and not (module and _import_root(module))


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
            if cls not in _native_classes and cls.__name__ == cls.__qualname__:
                self._classes.setdefault(cls.__module__, {})[cls.__name__] = cls
        for name in {"__main__", *self._imported} & self._classes.keys():
            vars(sys.modules[name]).update(self._classes[name])

    def forget(self) -> None:
        for name in self._imported:
            sys.modules.pop(name, None)
        for name in self._classes.get("__main__", ()):
            vars(sys.modules["__main__"]).pop(name, None)
