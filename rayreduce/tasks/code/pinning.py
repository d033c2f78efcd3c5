"""Pins a broadcast's `load` to the code and globals that its first job had.

Some slots run the `load` in that job and some in a later one, and all must get the same value. As
long as the driver changes nothing that the `load` uses, each job's own copy of it is enough.
"""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rayreduce.spec import references
from rayreduce.spec.broadcast import Broadcast
from rayreduce.tasks.code.forwarding import copy_of_this_thread, forwarded
from rayreduce.tasks.code.pickling import Copy, dumps


def changed_loads(referents: dict[str, Any]) -> dict[str, bytes]:
    """The first pickle of each `load` that has changed since, by broadcast name.

    Whatever the loads refer to is added to `referents`.
    """
    changed = {}
    for name in (names := list(referents)):
        if not isinstance(each := referents[name], Broadcast) or each._load is None:
            continue
        with references.collected() as used:
            pickled, _ = dumps(each._load)
        used.pop(name, None)
        first, used = each._first = each._first or (pickled, used)
        if first != pickled:
            changed[name] = first
        for other in used.keys() - referents.keys():
            referents[other] = used[other]
            names.append(other)
    return changed


@contextmanager
def unpickled(pickled: bytes, attempts: Copy) -> Iterator[tuple[Any, Copy]]:
    """Unpickle a pinned `load` into its own copy. Only its threads see the old class state."""
    copy = Copy()
    copy.loans, copy.in_use = attempts.loans, {cls: {} for cls in attempts.classes}
    load = copy.load(pickled)
    attempts.code += copy.code
    for name in copy.whole & attempts.whole:
        importlib.import_module(name)  # only an imported module can be forwarded
    with ExitStack() as stack:
        for cls, attributes in copy.in_use.items():
            for name, first in attributes.items():
                own = vars(cls).get(name, first)
                is_internal = name.startswith(("__", "_abc_")) and not hasattr(first, "__get__")
                if not (own is first or is_internal or hasattr(own, "__set__")):
                    setattr(cls, name, both := _Attribute(own, first, copy))
                    stack.callback(both.remove, cls, name)
        stack.enter_context(forwarded(copy))
        yield load, copy


class _Attribute:
    """A class attribute with two values: the first job's for the `load`, this job's elsewhere."""

    def __init__(self, own: Any, first: Any, copy: Copy) -> None:
        self._own, self._first, self._copy = own, first, copy

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        value = self._first if copy_of_this_thread() is self._copy else self._own
        bind = getattr(type(value), "__get__", None)
        return bind(value, instance, owner) if bind else value

    def remove(self, cls: type, name: str) -> None:
        if vars(cls).get(name) is self:
            setattr(cls, name, self._own)
