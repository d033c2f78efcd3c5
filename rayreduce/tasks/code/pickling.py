"""Pickles a job so that its copy behaves as the original does, in this process or another.

cloudpickle does the work. This module makes it pickle the user's modules by value, and fixes the
places where its copy would differ: file names, module globals, `functools` and class state.
"""

import importlib
import importlib.util
import io
import marshal
import pickle
import random
import sys
import threading
import typing
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial, singledispatch
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NewType, ParamSpec, TypeVar, TypeVarTuple
from weakref import WeakSet

import cloudpickle

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.record_file import RecordInput
from rayreduce.spec import references
from rayreduce.spec.references import CACHED_FUNCTION, DEFINITION
from rayreduce.tasks.code import bytecode
from rayreduce.tasks.code.ownership import import_root, root_of_name

_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
_NOT_COPIED = ("__builtins__", "__loader__", "__spec__")
_LOCKS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    type(threading.Lock()): lambda _: (threading.Lock, ()),
    type(threading.RLock()): lambda _: (threading.RLock, ()),
    threading.Condition: lambda each: (threading.Condition, (each._lock,)),
    threading.Semaphore: lambda each: (threading.Semaphore, (each._value,)),
    threading.BoundedSemaphore: lambda each: (threading.BoundedSemaphore, (each._initial_value,)),
}
"""For each type of lock, how to pickle it as a new, unlocked one."""

_HINTS = (TypeVar, ParamSpec, TypeVarTuple, NewType, getattr(typing, "TypeAliasType", None))
"""Type hints that normally pickle by name, which the module's copy does not define yet."""

_lock = threading.RLock()  # cloudpickle's by-value registry is global, and so are classes
_native_classes: WeakSet[type] = WeakSet()
"""Classes that this process has pickled by value. Unpickling here returns the originals."""


class Copy:
    """One attempt's copy of the user's code."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        """The copies of the modules, each with the globals that the job's functions use."""
        self.whole: set[str] = set()
        """The modules that have all their globals."""
        self.classes: list[type] = []
        self.code: list[CodeType] = []
        self.loans = ExitStack()
        """Borrowed classes have their pickled state until this is closed, which restores them."""
        self.in_use: dict[type, dict[str, Any]] = {}
        """Classes that another copy is using. Their pickled attributes go here instead."""

    def load(self, pickled: Any) -> Any:
        token = _loading.set(self)
        try:
            return pickle.loads(pickled)
        finally:
            _loading.reset(token)


_loading: ContextVar[Copy] = ContextVar("copy")


def dumps(subject: object) -> tuple[bytes, "Pickler"]:
    """The pickle, and the pickler, which knows what went into it."""
    with _lock:
        try:
            return _dumps(subject, by_value=True)
        except RayReduceError:
            # say, a module holds a socket: let each task import the module instead.
            return _dumps(subject, by_value=False)


def dumps_by_name(subject: object) -> bytes:
    """Pickle by name, for a module that travels as source and so defines its own code."""
    with _lock:
        return _dumps(subject, by_value=False)[0]


def _dumps(subject: object, *, by_value: bool) -> tuple[bytes, "Pickler"]:
    pickler = Pickler(file := io.BytesIO(), by_value)
    try:
        pickler.dump(Call(_first, subject, _Trailer(pickler)))
    except Exception as error:
        raise RayReduceError(
            f"The job will not pickle: {error} (near {brief(pickler.latest)}). Its code travels to "
            "other processes, so make locks, connections and open files in a setup() method."
        ) from None
    finally:
        # The memo refers to the pickler, in a cycle that the collector cannot see.
        pickler.clear_memo()
    return file.getvalue(), pickler


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Without `by_value`, it takes only the script by value, and other modules by name."""

    def __init__(self, file: Any, by_value: bool) -> None:
        super().__init__(file)
        self.by_value = by_value
        self.roots: dict[Path, None] = {}
        """The folders that the code comes from."""
        self.whole: set[str] = set()
        self.named: list[tuple[Any, str, Any]] = []
        """Top-level functions and classes, as (module copy, name, definition)."""
        self.imports: set[str] = set()
        """What the functions import when they are called."""
        self.words: set[str] = set()
        """The words in the code, and in the names of the user's modules that it comes from."""
        self.unpickles = False
        """Whether the job looks as if it may read a pickle."""
        self.latest = ""
        self._scanned: set[int] = set()
        self._locks: set[int] = set()
        """The ids of locks that are globals or class attributes in the user's code.

        Only these are recreated. Any other may be part of a queue or a client, whose copy would not
        work.
        """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop its file name from tracebacks
            self.unpickles |= bytecode.may_unpickle(obj)
            self.words |= bytecode.words(obj)
            return _code, (marshal.dumps(obj),)
        if references.is_object_ref(obj):
            return references.reduce_object_ref(obj)
        # Otherwise `from random import random` would give each task the same numbers.
        if obj is random._inst:
            return getattr, (random, "_inst")
        if isinstance(obj, cached_property):  # it holds a lock
            return cached_property, (obj.func,), {"attrname": vars(obj)["attrname"]}
        if id(obj) in self._locks:
            self._note_locks(obj)  # a condition has one inside
            return _LOCKS[type(obj)](obj)
        if type(obj) in _HINTS and self._takes_by_value(sys.modules.get(obj.__module__, sys)):
            return _reduce_hint(obj)
        if not isinstance(obj, DEFINITION | ModuleType):
            return super().reducer_override(obj)
        self.unpickles |= obj is RecordInput
        module = obj if isinstance(obj, ModuleType) else sys.modules.get(obj.__module__)
        if module and self._takes_by_value(module):
            self.latest = getattr(obj, "__qualname__", module.__name__)
            return self._reduce_users(obj, module)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # a lazy package
            return importlib.import_module, (obj.__name__,)
        return self._reduce_definition(obj)

    def _takes_by_value(self, module: ModuleType) -> bool:
        if not (root := import_root(module)):
            return False
        self.roots[root] = None
        self.words.update(module.__name__.split("."))
        if not self.by_value and module.__name__ != "__main__":
            return False
        # Left to itself, cloudpickle gives a module's copy and its functions two sets of globals.
        self.globals_ref.setdefault(id(vars(module)), _Namespace(module))
        self._note_locks(module)
        return True

    def _note_locks(self, owner: object) -> None:
        if id(owner) not in self._scanned:
            self._scanned.add(id(owner))
            values = list(getattr(owner, "__dict__", {}).values())
            self._locks.update(id(value) for value in values if type(value) in _LOCKS)

    def _reduce_users(self, obj: Any, module: ModuleType) -> Any:
        copy = getattr(self.globals_ref[id(vars(module))], "module", None)
        if isinstance(obj, ModuleType):
            self.whole.add(obj.__name__)
            state = {name: value for name, value in vars(obj).items() if name not in _NOT_COPIED}
            return _whole, (copy,), state
        if copy and vars(module).get(name := getattr(obj, "__name__", "")) is obj:
            self.named.append((copy, name, obj))
        if isinstance(obj, type):
            self._note_locks(obj)
        if isinstance(obj, CACHED_FUNCTION):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, FunctionType) and {"registry", "dispatch"} <= vars(obj).keys():
            return _dispatching, (dict(vars(obj)["registry"]),)
        with _by_value(module):
            return self._reduce_definition(obj)

    def _reduce_definition(self, obj: Any) -> Any:
        is_function = isinstance(obj, FunctionType)
        if is_function and (home := sys.modules.get(obj.__globals__.get("__name__"))):
            self._takes_by_value(home)  # a decorator's wrapper has the globals of another module
        reduced = super().reducer_override(obj)
        if not isinstance(reduced, tuple) or len(reduced) != 6:  # it is pickled by name
            return reduced
        if is_function:
            for name in bytecode.imports(obj.__code__):
                with suppress(ImportError):
                    package = obj.__globals__.get("__package__")
                    self.imports.add(importlib.util.resolve_name(name, package))
            return reduced
        _native_classes.add(obj)
        return (*reduced[:5], partial(_fill_class, reduced[5]))


def _reduce_hint(hint: Any) -> tuple[Any, ...]:
    """Recreate a type hint without its bound, which may be circular and is unused at run time."""
    kind = type(hint)
    if kind in (TypeVar, ParamSpec, TypeVarTuple):
        return kind, (hint.__name__,)
    return kind, (hint.__name__, getattr(hint, "__supertype__", Any))


@contextmanager
def _by_value(module: ModuleType) -> Iterator[None]:
    with _lock:
        name = module.__name__
        is_new = name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value()
        if is_new:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            if is_new:
                cloudpickle.unregister_pickle_by_value(module)


class Call:
    """Unpickles as the result of a call, which is made once however often it is referred to."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Trailer:
    """Pickled after the job, to add what pickling the job showed to be needed.

    That is the modules that its functions import, and then the names of its functions and classes.
    """

    def __init__(self, pickler: Pickler) -> None:
        self._pickler = pickler

    def __reduce__(self) -> tuple[Any, ...]:
        pickler, modules = self._pickler, []
        while pickler.imports:
            module = sys.modules.get(name := pickler.imports.pop())
            if root := (module and import_root(module)) or root_of_name(name):
                pickler.roots[root] = None
                is_wanted = pickler.by_value and name not in {"__main__", *pickler.whole}
                if is_wanted and module and import_root(module) and _pickles(module):
                    modules.append(module)
        return (_first, (modules, _Trailer(pickler))) if modules else (_name, (pickler.named[:],))


class _Sink:
    def write(self, data: Any) -> None:
        pass


def _pickles(module: ModuleType) -> bool:
    try:
        with references.collected():
            Pickler(_Sink(), by_value=True).dump(module)
    except Exception:
        return False
    return True


class _Namespace(Call):
    """Unpickles as the globals of the module's copy."""

    def __init__(self, original: ModuleType) -> None:
        identity = {name: vars(original)[name] for name in _IDENTITY if name in vars(original)}
        self.module = Call(_new_module, identity)
        super().__init__(vars, self.module)


def _first(subject: Any, _: object) -> Any:
    return subject


def _name(named: list[tuple[ModuleType, str, Any]]) -> None:
    for module, name, definition in named:
        vars(module)[name] = definition


def _code(marshalled: bytes) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    _loading.get().code.append(code)
    return code


def _new_module(identity: dict[str, Any]) -> ModuleType:
    vars(module := ModuleType(identity["__name__"])).update(identity)
    return _loading.get().modules.setdefault(module.__name__, module)


def _whole(module: ModuleType) -> ModuleType:
    _loading.get().whole.add(module.__name__)
    return module


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _dispatching(registry: dict[type, Callable[..., Any]]) -> Any:
    function = singledispatch(registry[object])
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    return function


_own_states: dict[type, dict[str, Any]] = {}
_borrowers: Counter[type] = Counter()


def _fill_class(fill: Callable[[type, Any], None], cls: type, state: Any) -> None:
    """Give `cls` its pickled state for the length of an attempt.

    Inline, `cls` is the user's own class, so the attempt borrows it and restores it afterwards. In
    a slot it may be an earlier attempt's class, whose instances a broadcast has kept.
    """
    copy = _loading.get()
    if cls in copy.in_use:
        copy.in_use[cls] = state[0]
        copy.classes.append(cls)
        return
    with _lock:
        if cls in _native_classes:
            _own_states.setdefault(cls, dict(vars(cls)))
            _borrowers[cls] += 1
            copy.loans.callback(_give_back, cls)
        fill(cls, state)
        if cls not in _native_classes:
            copy.loans.callback(_remove_others, cls, set(vars(cls)))
    copy.classes.append(cls)


def _give_back(cls: type) -> None:
    with _lock:
        _borrowers[cls] -= 1
        if not _borrowers[cls]:
            del _borrowers[cls]
            own = _own_states.pop(cls)
            _remove_others(cls, set(own))
            for name, value in own.items():
                if vars(cls).get(name) is not value:
                    setattr(cls, name, value)


def _remove_others(cls: type, names: set[str]) -> None:
    for name in vars(cls).keys() - names:
        delattr(cls, name)
