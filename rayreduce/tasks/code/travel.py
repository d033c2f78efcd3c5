"""Takes the user's code from the driver to a task.

Functions and classes from the user's own modules are pickled by value, so a task runs just what
the driver has loaded, with its globals as they stand. The modules beside them go along as source,
for what is imported later or by name. Installed packages must be on every node.
"""

import importlib.util
import linecache
import os
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rayreduce.spec.broadcast import Broadcast
from rayreduce.spec.snapshot import Snapshot
from rayreduce.tasks.code import loads, pinning, script, settings, watching
from rayreduce.tasks.code.forwarding import copy_of_this_thread, forwarded
from rayreduce.tasks.code.freeing import note_copy
from rayreduce.tasks.code.importer import Importer
from rayreduce.tasks.code.ownership import import_root
from rayreduce.tasks.code.pickling import Copy, dumps
from rayreduce.tasks.code.sources import ModuleSource, sources_in

report_code: Callable[[list[CodeType]], None] | None = None
"""Set in a slot, where an attempt has the process to itself and reports the code that it ran."""
_in_attempt = False


@dataclass
class Code:
    """A job's captured code.

    It is stored as its own pickle, followed by the raw `pickled` bytes.
    """

    pickled: Any
    sources: dict[str, ModuleSource]
    size: int = 0
    spares: dict[str, script.Spare] | None = None
    settings: dict[str, Any] | None = None
    references: tuple[str, ...] = ()
    snapshots: tuple[str, ...] = ()
    """The `references` that are broadcast values."""
    pinned: dict[str, bytes] | None = None
    """By broadcast, a `load` to run in place of the one in `pickled`."""
    has_loads: bool = False

    def parts(self) -> tuple[bytes, bytes]:
        return pickle.dumps(replace(self, pickled=b"")), self.pickled

    @staticmethod
    def read(stored: Any) -> "Code":
        code: Code = pickle.loads(stored)
        code.pickled = code.pickled or memoryview(stored)[-code.size :]
        return code


def capture(subject: object, references: dict[str, Any], variables: Collection[str]) -> Code:
    """Capture `subject` and the code that it needs.

    Pickling fills `references`. `variables` are the names that the job's `runtime_env` sets.
    """
    pickled, pickler = dumps(subject)
    spares = None
    if pickler.unpickles and (root := import_root(main := sys.modules["__main__"])):
        taken = [
            name for _, name, definition in pickler.named if vars(main).get(name) is definition
        ]
        if spares := script.spares(taken):
            pickler.roots.setdefault(root)
    words = None if pickler.unpickles else pickler.words
    sources = sources_in(list(pickler.roots), words, pickler.whole)
    pinned = pinning.changed_loads(references)
    snapshots = tuple(name for name, each in references.items() if type(each) is Snapshot)
    has_loads = any(isinstance(each, Broadcast) for each in references.values())
    sent = settings.sent(variables)
    return Code(
        pickled,
        sources,
        len(pickled),
        spares,
        sent,
        tuple(references),
        snapshots,
        pinned,
        has_loads,
    )


@contextmanager
def restored(code: Code) -> Iterator[Any]:
    """Give a fresh copy of the captured subject. Imports resolve to that copy inside the block."""
    copy = Copy()
    importer = Importer(copy, code.sources, loads.kept_modules(code.references))

    own_thread = threading.current_thread()

    copies = [copy]  # pinned loads add their copies, since they may read other broadcasts

    @contextmanager
    def around_load(name: str) -> Iterator[Any]:
        is_alone = threading.current_thread() is own_thread
        if not (has_process or copy_of_this_thread() in copies):
            yield None
        elif pinned := (code.pinned or {}).get(name):
            with pinning.unpickled(pinned, copy) as (load, its_copy):
                copies.append(its_copy)
                with loads.recorded(name, its_copy, importer, is_alone=is_alone):
                    yield load
            loads.replay(copy, [name])
        else:
            with loads.recorded(name, copy, importer, is_alone=is_alone):
                yield None

    with ExitStack() as stack:
        if has_process := report_code is not None and not _in_attempt:  # a task may run a job
            stack.enter_context(_whole_process(code, copy))
        stack.enter_context(settings.for_this_thread(code.settings or {}))
        stack.enter_context(importer.installed())
        stack.enter_context(copy.loans)
        stack.callback(note_copy, len(code.pickled))
        subject = copy.load(code.pickled)
        stack.enter_context(_as_main(code, copy) if has_process else forwarded(copy))
        importer.loaded()
        loads.replay(copy, code.references)
        stack.enter_context(watching.loads.watched(around_load))
        yield subject


@contextmanager
def _whole_process(code: Code, copy: Copy) -> Iterator[None]:
    global _in_attempt
    assert report_code
    settings.adopt(code.settings or {})
    for path, text, *_ in code.sources.values():  # for tracebacks on nodes that lack the file
        linecache.cache[path] = (partial(importlib.util.decode_source, text),)
    # What the slot has imported through sys.path must not hide the job's own.
    names = code.sources.keys() & sys.modules.keys() - {"__main__"}
    hidden = {name: sys.modules.pop(name) for name in names if import_root(sys.modules[name])}
    _in_attempt = True
    try:
        yield
    finally:
        _in_attempt = False
        sys.modules.update(hidden)
        report_code(copy.code)


@contextmanager
def _as_main(code: Code, copy: Copy) -> Iterator[None]:
    main = copy.modules.setdefault("__main__", ModuleType("__main__"))
    main.__spec__ = _spec_of_script(main)
    vars(main).setdefault("__getattr__", script.Finder(copy, code.spares or {}))
    own = sys.modules["__main__"]
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    try:
        yield
    finally:
        sys.modules["__main__"] = sys.modules["__mp_main__"] = own


def _spec_of_script(main: ModuleType) -> ModuleSpec | None:
    """The `__spec__` for the script's copy.

    A process that multiprocessing spawns imports the module of that name, or else runs the script's
    file. That is safe only if the file is on this node and has its `__main__` guard.
    """
    file = vars(main).get("__file__", "")
    if not (os.path.isfile(file) and b"__main__" in Path(file).read_bytes()):
        return ModuleSpec("__main__", None)
    return ModuleSpec(f"{main.__package__}.{Path(file).stem}", None) if main.__package__ else None
