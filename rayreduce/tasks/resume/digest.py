"""A digest of objects and code that is the same in every process, until they change.

The user's functions are hashed by their bytecode, not their position in a file, along with the
globals and helpers that they use. Installed code is hashed by name. When in doubt, digests differ.
"""

import argparse
import random
import secrets
import sys
from collections.abc import Collection
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import xxhash

from rayreduce.spec.broadcast import Broadcast
from rayreduce.spec.references import CACHED_FUNCTION, is_object_ref
from rayreduce.spec.snapshot import Snapshot, restore
from rayreduce.tasks.code import bytecode
from rayreduce.tasks.code.ownership import import_root, is_users
from rayreduce.tasks.collector import is_plain

_PLAIN = frozenset({str, bytes, int, float, bool, type(None), tuple, list, dict})
_SORTABLE = ({str}, {int}, {bytes})
_REFLECTION = {"getattr", "vars", "__dict__", "globals", "eval", "attrgetter", "methodcaller"}
_READS_COMMAND_LINE = {"argv", "parse_args", "parse_known_args"}
_IGNORED_CLASS_ATTRIBUTES = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
    "__dataclass_fields__",
    "__dataclass_params__",
}

_of_snapshots: WeakKeyDictionary[Snapshot, str] = WeakKeyDictionary()


class _Hash:
    def __init__(self) -> None:
        self.state = xxhash.xxh3_128()
        self.write = self.state.update


class Digester(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *, with_data: bool = True, with_code: bool = True) -> None:
        """Without `with_data`, all in-memory inputs hash alike.

        Without `with_code`, only the values that functions use are hashed, and not their bytecode.
        """
        self._hash = _Hash()
        super().__init__(self._hash, protocol=5)
        self.words: set[str] = set()
        """The words in the names and strings of the user's code."""
        self.imports: set[str] = set()
        self._with_data, self._with_code = with_data, with_code
        self._numbers: dict[int, int] = {}
        self._definitions: list[Any] = []
        """The user's functions, classes and modules. Each is hashed as its index in this list."""

    def digest(self, subject: object) -> str:
        try:
            self.dump(subject)
            self._describe_all()
            if arguments := self.arguments_read():
                self.dump(arguments)
        except Exception:  # what will not pickle cannot be known to be the same
            return secrets.token_hex(16)
        return self._hash.state.hexdigest()

    def arguments_read(self) -> list[str]:
        """The program's arguments, if the code that has been hashed may read them."""
        return [] if _READS_COMMAND_LINE.isdisjoint(self.words) else _arguments()

    def _describe_all(self) -> None:
        """Hash each definition met. For a module, hash only the attributes that the code names."""
        described = 0
        done: set[tuple[int, str]] = set()
        while True:
            while described < len(self._definitions):
                self.dump(self._description(self._definitions[described]))
                described += 1
            is_all_used = not _REFLECTION.isdisjoint(self.words)
            attributes = {
                (number, name): value
                for number, each in enumerate(self._definitions)
                if isinstance(each, ModuleType)
                for name, value in sorted(vars(each).items())
                if (number, name) not in done
                and (name in self.words or (is_all_used and not name.startswith("__")))
            }
            if not attributes:
                return
            done.update(attributes)
            self.dump(attributes)

    def persistent_id(self, obj: Any) -> Any:
        """What to hash in place of an object, or None to hash its pickle."""
        if (kind := type(obj)) in _PLAIN:
            return ("arguments", _arguments()) if obj is sys.argv else None
        if kind is set or kind is frozenset:
            return kind.__name__, self._in_order(obj)
        if kind is CodeType:
            return self._with_code and _instructions(obj)
        if kind is CACHED_FUNCTION or kind is cached_property:
            return "cached", obj.func if kind is cached_property else obj.__wrapped__
        if issubclass(kind, FunctionType | type | ModuleType):
            return self._definition(obj)
        if kind is argparse.Namespace:  # ignore a script's own --resume flag
            return "options", {name: value for name, value in vars(obj).items() if name != "resume"}
        if kind is Broadcast:
            return "broadcast", obj._load, obj._code, obj._snapshot and of_snapshot(obj._snapshot)
        if issubclass(kind, Snapshot):
            return "data", self._with_data and xxhash.xxh3_128_hexdigest(obj.data)
        if obj is random._inst or obj is _numpys_generator():  # each task seeds its own
            return ("random",)
        if is_object_ref(obj):
            return "object", obj.hex()
        return ("lock",) if kind.__module__ in ("_thread", "threading") else None

    def _in_order(self, items: Collection[Any]) -> list[Any]:
        if set(map(type, items)) in _SORTABLE:
            return sorted(items)
        return sorted(items, key=repr if all(map(is_plain, items)) else _ShallowDigester.of)

    def _definition(self, obj: Any) -> Any:
        if id(obj) not in self._numbers:
            if name := _installed_name(obj):
                return ("installed", *name)
            self._numbers[id(obj)] = len(self._definitions)
            self._definitions.append(obj)
        return ("own", self._numbers[id(obj)])

    def _description(self, obj: Any) -> Any:
        if isinstance(obj, type):
            own = {
                name: value
                for name, value in vars(obj).items()
                if name not in _IGNORED_CLASS_ATTRIBUTES
            }
            return (
                obj.__name__,
                type(obj),
                obj.__bases__,
                own,
                getattr(obj, "__struct_defaults__", ()),
            )
        if not isinstance(obj, FunctionType):
            return None
        if {"registry", "dispatch"} <= vars(obj).keys():  # a `singledispatch` function
            return list(vars(obj)["registry"].items())
        cells = [cell.cell_contents for cell in obj.__closure__ or () if _is_filled(cell)]
        used = {}
        if is_users(obj.__globals__):
            self.words |= bytecode.words(obj.__code__)
            self.imports |= bytecode.imports(obj.__code__)
            names = bytecode.globals_read(obj.__code__)
            if not names.isdisjoint({"globals", "eval"}):
                names = frozenset(name for name in obj.__globals__ if not name.startswith("_"))
            used = {n: obj.__globals__[n] for n in sorted(names) if n in obj.__globals__}
        return obj.__code__, obj.__defaults__, obj.__kwdefaults__, cells, used, vars(obj)


class _ShallowDigester(Digester):
    """A digest for sorting a set.

    It skips the insides of functions and classes, to avoid cycles.
    """

    @staticmethod
    def of(item: object) -> str:
        (digester := _ShallowDigester()).dump(item)
        return digester._hash.state.hexdigest()

    def _definition(self, obj: Any) -> Any:
        return getattr(obj, "__qualname__", obj.__name__)


def _installed_name(obj: Any) -> tuple[str, str] | None:
    """An installed object's module and name. None if it is the user's, or made at run time."""
    if isinstance(obj, ModuleType):
        return None if import_root(obj) else (obj.__name__, "")
    # Even if it has taken a library function's name.
    if isinstance(obj, FunctionType) and is_users(obj.__globals__):
        return None
    if not (module := sys.modules.get(obj.__module__)):
        return None
    if import_root(module) or "<" in obj.__qualname__:
        return None
    is_made = isinstance(obj, type) and obj.__module__ in ("types", "abc")
    return (
        None
        if is_made and not hasattr(module, obj.__name__)
        else (module.__name__, obj.__qualname__)
    )


def _arguments() -> list[str]:
    return [word for word in sys.argv[1:] if word != "--resume"]


def _numpys_generator() -> object:
    return getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)


def _is_filled(cell: Any) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _instructions(code: CodeType) -> tuple[Any, ...]:
    """Everything that determines how `code` behaves, which excludes its file and line numbers."""
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars
    return shape, names, code.co_code, code.co_consts, code.co_exceptiontable


def of_snapshot(snapshot: Snapshot) -> str:
    """A snapshot's digest. A small one is hashed by value, since sets pickle in random order."""
    if snapshot not in _of_snapshots:
        if isinstance(snapshot.data, bytes):
            digest = Digester().digest(restore(snapshot.data, snapshot.code))
        else:
            digest = xxhash.xxh3_128_hexdigest(snapshot.data)
        _of_snapshots[snapshot] = digest
    return _of_snapshots[snapshot]
