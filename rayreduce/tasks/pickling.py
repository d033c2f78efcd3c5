"""Pickles a job so that its copy behaves as the original does, in this process or another.

cloudpickle does the work. This teaches it to take the user's modules by value, and mends the
places where its copy would differ: file names, module globals, `functools` and class state.
"""

import importlib
import io
import marshal
import os
import pickle
import site
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache, partial, singledispatch
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

import cloudpickle

from rayreduce.errors import RayReduceError, brief
from rayreduce.spec.references import is_object_ref, reduce_object_ref

_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
_NOT_COPIED = ("__builtins__", "__loader__", "__spec__")
_CACHED_FUNCTION = type(cache(print))

_lock = threading.RLock()  # cloudpickle's choice of modules is global, and so are classes
native_classes: WeakSet[type] = WeakSet()
"""Classes that this process has pickled by value. Unpickling finds these very ones again."""


def dumps(subject: object) -> tuple[bytes, list[Path]]:
    """The pickle, and the folders that the user's code in it was imported from."""
    with _lock:
        try:
            return _dumps(subject, by_value=True)
        except RayReduceError:  # say, a module that holds a lock: each task can import its own
            return _dumps(subject, by_value=False)


@contextmanager
def loaded(pickled: bytes) -> Iterator[tuple[Any, list[type]]]:
    """The subject and its classes, which have their pickled state until the block ends."""
    with ExitStack() as loans:
        _loans.set(loans)
        stream = pickle.Unpickler(io.BytesIO(pickled))
        yield stream.load(), stream.load()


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
        if is_object_ref(obj):
            return reduce_object_ref(obj)
        if isinstance(obj, cached_property):  # it holds a lock
            return cached_property, (obj.func,), {"attrname": vars(obj)["attrname"]}
        if isinstance(obj, FunctionType | type | ModuleType | _CACHED_FUNCTION):
            module = obj if isinstance(obj, ModuleType) else sys.modules.get(obj.__module__)
            if module and (reduced := self._reduce_users(obj, module)):
                return reduced
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # a lazy package
            return importlib.import_module, (obj.__name__,)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            native_classes.add(obj)
            self.classes.append(obj)
            return (*reduced[:5], partial(_fill_class, reduced[5]))
        return reduced

    def _reduce_users(self, obj: Any, module: ModuleType) -> tuple[Any, ...] | None:
        if not (root := import_root(module)):
            return None
        self.latest = getattr(obj, "__qualname__", obj.__name__)
        self.roots[root] = None
        if not self._by_value and module.__name__ != "__main__":
            return None
        taken = module.__name__ in cloudpickle.list_registry_pickle_by_value()
        if not taken and module.__name__ in sys.modules:
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)
        # Left to itself, cloudpickle gives a module's copy and its functions two sets of globals.
        namespace = self.globals_ref.setdefault(id(vars(module)), _Namespace(module))
        if obj is module:
            state = {name: value for name, value in vars(obj).items() if name not in _NOT_COPIED}
            return _same, (namespace.module,), state
        if isinstance(obj, _CACHED_FUNCTION):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, FunctionType) and {"registry", "dispatch"} <= vars(obj).keys():
            return _dispatching, (dict(vars(obj)["registry"]),)
        return None


class _Call:
    """Unpickles as the result of a call, which is made once however often it is referred to."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Namespace(_Call):
    """Unpickles as the globals of a new module."""

    def __init__(self, original: ModuleType) -> None:
        identity = {name: vars(original)[name] for name in _IDENTITY if name in vars(original)}
        self.module = _Call(_new_module, identity)
        super().__init__(vars, self.module)


def _same(module: ModuleType) -> ModuleType:
    return module


def _new_module(identity: dict[str, Any]) -> ModuleType:
    vars(module := ModuleType(identity["__name__"])).update(identity)
    return module


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _dispatching(registry: dict[type, Callable[..., Any]]) -> Any:
    function = singledispatch(registry[object])
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    return function


_loans: ContextVar[ExitStack] = ContextVar("loans")
_own_states: dict[type, dict[str, Any]] = {}
_borrowers: Counter[type] = Counter()


def _fill_class(fill: Callable[[type, Any], None], cls: type, state: Any) -> None:
    """Inline, `cls` is the user's own class. An attempt borrows it, and gives it back as it was."""
    with _lock:
        if cls in native_classes:
            _own_states.setdefault(cls, dict(vars(cls)))
            _borrowers[cls] += 1
            _loans.get().callback(_give_back, cls)
        fill(cls, state)


def _give_back(cls: type) -> None:
    with _lock:
        _borrowers[cls] -= 1
        if not _borrowers[cls]:
            del _borrowers[cls]
            own = _own_states.pop(cls)
            for name in vars(cls).keys() - own.keys():
                delattr(cls, name)
            for name, value in own.items():
                if vars(cls).get(name) is not value:
                    setattr(cls, name, value)


def import_root(module: ModuleType) -> Path | None:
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
