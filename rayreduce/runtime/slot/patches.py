"""Finds what a job has changed in installed modules and their classes.

Libraries change their own globals all the time, so a change counts only if the user's code can
have made it, or if one package has replaced another's function.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rayreduce.tasks.code import bytecode
from rayreduce.tasks.code.ownership import is_users, root_of_name

_ABSENT: Any = object()
_IMMUTABLE_TYPE = 1 << 8
_PATCHING = (
    *("activate", "apply", "config", "enable", "eval", "exec", "freeze", "hook", "inject"),
    *("install", "instrument", "mock", "patch", "register", "set_", "setup"),
)
_UNWATCHED = ("ray", "__main__", "__mp_main__")


@dataclass
class _Watched:
    """A module's or class's namespace, or `sys.modules`, with a saved copy to compare it to."""

    owner: Any
    package: str
    live: Mapping[str, Any]
    saved: dict[str, Any]

    def changes(self) -> Iterator[tuple[str, Any, Any]]:
        live = dict(self.live)
        for name in live.keys() | self.saved.keys():
            old, new = self.saved.get(name, _ABSENT), live.get(name, _ABSENT)
            if old is not new and isinstance(name, str):
                yield name, old, new

    def keep(self, name: str, value: Any) -> None:
        if value is _ABSENT:
            self.saved.pop(name, None)
        else:
            self.saved[name] = value

    def undo(self, name: str, old: Any) -> None:
        if not isinstance(self.owner, type):
            if old is _ABSENT:
                del self.owner[name]
            else:
                self.owner[name] = old
        elif old is _ABSENT:
            type.__delattr__(self.owner, name)
        else:
            type.__setattr__(self.owner, name, old)


class Patches:
    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._watched: list[_Watched] = []
        self.watch_new_modules()
        self._watched.append(_Watched(sys.modules, "", sys.modules, sys.modules.copy()))

    def watch_new_modules(self) -> set[str]:
        """Start watching the modules imported since the last call, and return their names."""
        new = sys.modules.copy().keys() - self._modules
        for name in list(new):
            module = sys.modules.get(name)
            if not issubclass(type(module), ModuleType):
                continue
            namespace = object.__getattribute__(module, "__dict__")
            if is_users(namespace) or getattr(namespace.get("__spec__"), "_initializing", False):
                new.remove(name)
            elif (package := name.partition(".")[0]) not in _UNWATCHED:
                self._watched.append(_Watched(namespace, package, namespace, dict(namespace)))
                self._watched += [
                    _Watched(cls, package, vars(cls), dict(vars(cls)))
                    for cls in list(namespace.values())
                    if issubclass(type(cls), type)
                    and not cls.__flags__ & _IMMUTABLE_TYPE
                    and str(vars(cls).get("__module__")).partition(".")[0] == package
                    and (cls.__module__ == name or cls.__module__ not in sys.modules)
                ]
        self._modules |= new
        return new

    def changes(self) -> Iterator[tuple[_Watched, str, Any, Any]]:
        """Yield each change as (namespace, attribute name, old value, new value)."""
        for each in self._watched[:]:
            try:
                if each.live == each.saved:
                    continue
            except Exception:  # arrays do not compare
                pass
            for change in each.changes():
                yield each, *change

    def keep_those_by(self, modules: Collection[str]) -> None:
        """Accept the patches made by importing `modules`, since those imports will not run
        again."""
        for watched, name, _, new in self.changes():
            if _module_of(new) in modules and not _is_users(new):
                watched.keep(name, new)

    def restore(self, code: Collection[CodeType]) -> bool:
        """Undo the patches made by `code`.

        Returns False if a patch remains that cannot be undone.
        """
        is_all = True
        for watched, name, old, new in self.changes():
            is_import = watched.owner is sys.modules or isinstance(new, ModuleType)
            if is_import and old is _ABSENT and getattr(new, "__spec__", None):
                if not root_of_name(new.__spec__.name):
                    watched.keep(name, new)
            elif _is_users(new) or any(bytecode.sets_attribute(each, name) for each in code):
                watched.undo(name, old)
            elif _is_foreign(old, new, watched.package):
                is_all = False  # only the library that made it knows how to undo it
            else:
                watched.keep(name, new)
        return is_all


def may_patch(code: CodeType) -> bool:
    """Whether `code` seems to patch a library, or to ask one library to patch another."""
    return bytecode.sets_attributes(code) or bytecode.mentions(code, _PATCHING)


def _function(value: Any) -> Any:
    if type(value) is property:
        return value.fget
    return value.__func__ if type(value) in (classmethod, staticmethod, MethodType) else value


def _module_of(value: Any) -> str:
    """The module where a function or class was defined, whatever `functools.wraps` says."""
    if type(value := _function(value)) is FunctionType:
        return str(value.__globals__.get("__name__"))
    return str((value if issubclass(type(value), type) else type(value)).__module__)


def _is_users(value: Any) -> bool:
    function = _function(value)
    return type(function) is FunctionType and is_users(function.__globals__)


def _is_foreign(old: Any, new: Any, package: str) -> bool:
    if not (package and callable(_function(old)) and callable(_function(new))):
        return False
    maker = _module_of(new).partition(".")[0]
    return maker != package and maker not in sys.stdlib_module_names
