"""The user's modules as source, for what a task imports and the job's pickle lacks."""

import os
import pickle
import sys
from collections.abc import Collection, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from pathlib import Path, PosixPath
from types import CodeType, ModuleType, NoneType
from typing import Any, NamedTuple

from rayreduce.errors import RayReduceError
from rayreduce.sizes import KiB, MiB, format_size
from rayreduce.spec.broadcast import Broadcast
from rayreduce.tasks.code import bytecode
from rayreduce.tasks.code.ownership import import_root
from rayreduce.tasks.code.pickling import Copy, dumps_by_name

MAX_SOURCE_BYTES = 128 * MiB
MAX_PLAIN_ITEMS = 1000
_MAX_PLAIN_TEXT = 64 * KiB
_SCALARS = {NoneType, bool, int, float, Decimal, date, datetime, time, timedelta, PosixPath}
# Objects of these modules' classes do not count as state.
_STATELESS = {"__future__", "logging", "re", "typing"}


class ModuleSource(NamedTuple):
    path: str
    """The file's path on the driver."""
    text: bytes
    values: bytes = b""
    """If the driver imported it, a pickle of (its plain globals, whether those are all)."""
    broadcasts: bytes = b""
    """A pickle of its globals that are broadcasts, or small collections that contain some."""

    def run(self, module: ModuleType, copy: Copy) -> CodeType:
        """Execute the source in `module`, and then give it the driver's values."""
        exec(code := _compiled(self.path, self.text), namespace := vars(module))
        values, are_all = pickle.loads(self.values) if self.values else ({}, True)
        for name, value in values.items():
            if name in namespace:
                own = namespace[name]
                if type(own) is type(value) and _is_plain(own) and own == value:
                    continue
            # Skip globals that the module changes itself: they may describe state that was not
            # sent.
            is_state = isinstance(value, list | dict | set)
            if are_all or not (is_state or name in bytecode.rebound_globals(code)):
                namespace[name] = value
        if self.broadcasts:
            namespace.update(copy.load(self.broadcasts))
        return code


def sources_in(
    roots: Sequence[Path], words: set[str] | None, whole: Collection[str]
) -> dict[str, ModuleSource]:
    """The source of every module under `roots`, by module name.

    Globals may hold passwords, so a module carries the driver's values only if code with these
    `words` may import it. None means that the code may import anything. The `whole` modules are
    already in the job's pickle.
    """
    sources, size = {}, 0
    for root in reversed(roots):
        for name, path in _modules(root):
            sources[name] = ModuleSource(str(path), path.read_bytes())
            if (size := size + len(sources[name].text)) > MAX_SOURCE_BYTES:
                raise RayReduceError(
                    f"The Python modules in {root} exceed {format_size(MAX_SOURCE_BYTES)}. "
                    "Move the job to a folder of its own, and install its libraries."
                )
    values = {name: _values(name, source.path) for name, source in sources.items()}
    if words is not None and any(values.values()):
        values = {name: values[name] for name in modules_reached(sources, words)}
    for name in filter(values.get, values):
        broadcasts = b"" if name in whole else _broadcasts(sys.modules[name])
        sources[name] = sources[name]._replace(values=values[name], broadcasts=broadcasts)
    return sources


def modules_reached(sources: dict[str, ModuleSource], words: set[str]) -> set[str]:
    """The modules that the words name, those that these name in turn, and their packages."""
    reached: set[str] = set()
    while not bytecode.imports_by_name(words):
        named = {name for name in sources.keys() - reached if name.rpartition(".")[2] in words}
        if not named:
            return reached
        reached |= named
        words = words.union(*(_words(name, sources[name].text) for name in named))
    return set(sources)


@lru_cache(256)
def _words(name: str, text: bytes) -> frozenset[str]:
    return bytecode.words_in(f"{name} {text.decode(errors='replace')}")


def _modules(folder: Path, package: str = "") -> Iterator[tuple[str, Path]]:
    """The modules in `folder`, in its packages, and in plain folders that were imported from."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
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


def _values(name: str, path: str) -> bytes:
    namespace = getattr(sys.modules.get(name), "__dict__", {})
    if os.path.abspath(namespace.get("__file__") or "") != path:
        return b""
    values, are_all = {}, True
    for key, value in list(namespace.items()):
        if key.startswith("__") or callable(value) or issubclass(type(value), ModuleType):
            continue
        if _is_plain(value):
            values[key] = value
        elif type(value).__module__ not in _STATELESS:
            are_all = False
    return pickle.dumps((values, are_all))


def _broadcasts(module: ModuleType) -> bytes:
    found = {
        name: value
        for name, value in vars(module).copy().items()
        if _is_plain(value, also=Broadcast) and not _is_plain(value)
    }
    return dumps_by_name(found) if found else b""


def _is_plain(value: object, also: type | None = None) -> bool:
    """Whether it is a number, text, date or path, or a small collection of those."""
    items: list[Any] = [value]
    for item in items:
        if (kind := type(item)) in (list, tuple, set, frozenset, dict):
            if len(items) + len(item) > MAX_PLAIN_ITEMS:
                return False
            items += [*item, *item.values()] if kind is dict else item
        elif kind in (str, bytes):
            if len(item) > _MAX_PLAIN_TEXT:
                return False
        elif (kind not in _SCALARS and kind is not also) or getattr(item, "tzinfo", None):
            return False
    return True


@lru_cache(256)
def _compiled(path: str, text: bytes) -> CodeType:
    return compile(text, path, "exec", dont_inherit=True)
