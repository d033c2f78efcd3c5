"""Pins a broadcast's `load` to the code and globals that its first job had.

Some slots load in that job and some in a later one, and all must get the same value. While the
driver has changed nothing that the `load` uses, a job's own copy of it will do.
"""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rayreduce.spec import references
from rayreduce.spec.broadcast import Broadcast
from rayreduce.tasks.code.forwarding import forwarded
from rayreduce.tasks.code.pickling import Copy, dumps, put_state_back


def changed_loads(referents: dict[str, Any]) -> dict[str, bytes]:
    """By broadcast, the first pickle of each `load` that differs now. Adds what those refer to."""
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
    """The `load`, in a copy of its own. It borrows the classes from the attempt's copy."""
    with ExitStack() as stack:
        for cls in attempts.classes:
            stack.callback(put_state_back, cls, dict(vars(cls)))
        copy = Copy()
        copy.loans = attempts.loans
        load = copy.load(pickled)
        for name in copy.whole & attempts.whole:
            importlib.import_module(name)  # only an imported module can be forwarded
        with forwarded(copy):
            yield load, copy
        attempts.code += copy.code
