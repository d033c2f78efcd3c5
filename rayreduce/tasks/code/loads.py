"""Records the side effects of a broadcast's `load` on the user's code, and replays them.

Later attempts reuse the loaded value without running the `load`, so they need its effects too.
"""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from rayreduce.tasks.code import bytecode, settings
from rayreduce.tasks.code.importer import Imported, Importer
from rayreduce.tasks.code.pickling import Copy


@dataclass
class _Effects:
    modules: Imported
    assigned: list[tuple[str | type, str, Any]]
    """The globals and class attributes that it set: (module name or class, name, value)."""
    variables: dict[str, str]
    """The environment variables that it set. Only jobs that use the broadcast get them."""


_effects: dict[str, _Effects] = {}
"""The effects of each `load`, by broadcast name."""


@contextmanager
def recorded(broadcast: str, copy: Copy, importer: Importer, *, is_alone: bool) -> Iterator[None]:
    """Record the effects of a `load`. Unless `is_alone`, other calls may be assigning names too."""
    before = {key: dict(vars(owner)) for key, owner in _owners(copy).items()}
    environment = dict(os.environ)
    # Per-thread settings cannot be passed to other threads, so they are undone after the load.
    with settings.for_this_thread({}), nullcontext() if is_alone else _code_run(copy) as ran:
        yield
    assigned = [
        (key, name, value)
        for key, owner in _owners(copy).items()
        for name, value in dict(vars(owner)).items()
        if key in before and not name.startswith("__")
        if name not in before[key] or before[key][name] is not value
        if ran is None or any(bytecode.assigns(code, name) for code in ran)
    ]
    variables = dict(os.environ.items() - environment.items())
    _effects[broadcast] = _Effects(dict(importer.from_source), assigned, variables)


@contextmanager
def _code_run(copy: Copy) -> Iterator[set[CodeType]]:
    """Collect the code of the user's functions that this thread calls inside the block."""
    ran, outer = set(), sys.gettrace()

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        if frame.f_globals.get("__name__") in copy.modules:
            ran.add(frame.f_code)
        return outer and outer(frame, event, argument)

    sys.settrace(on_call)
    try:
        yield ran
    finally:
        sys.settrace(outer)


def kept_modules(broadcasts: Collection[str]) -> Imported:
    """The modules that the loads of these broadcasts imported."""
    return {name: kept for each in _of(broadcasts) for name, kept in each.modules.items()}


def replay(copy: Copy, broadcasts: Collection[str]) -> None:
    owners = _owners(copy)
    for effects in _of(broadcasts):
        os.environ.update(effects.variables)
        for key, name, value in effects.assigned:
            if key in owners:
                setattr(owners[key], name, value)


def forget_others(broadcasts: Collection[str]) -> None:
    for name in set(_effects).difference(broadcasts):
        _effects.pop(name, None)


def _of(broadcasts: Collection[str]) -> list[_Effects]:
    return [effects for name, effects in _effects.copy().items() if name in broadcasts]


def _owners(copy: Copy) -> dict[str | type, Any]:
    return dict([*copy.modules.items(), *((cls, cls) for cls in copy.classes)])
