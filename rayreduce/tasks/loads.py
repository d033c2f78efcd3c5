"""What a broadcast's `load` did to its attempt's copy of the code, for the attempts that follow.

They are given its value and do not run it, so they are given this too.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rayreduce.spec import broadcast
from rayreduce.tasks.importer import Imported, Importer
from rayreduce.tasks.pickling import Copy


@dataclass
class _Effects:
    modules: Imported
    assigned: list[tuple[str | type, str, Any]]
    """Globals and class attributes: the module's name or the class, the name, and the value."""


_effects: dict[str, _Effects] = {}
"""By broadcast."""


@contextmanager
def recorded(copy: Copy, importer: Importer) -> Iterator[None]:
    """Around a `load`."""
    loaded = broadcast.loaded()
    before = {key: dict(vars(owner)) for key, owner in _owners(copy).items()}
    yield
    assigned = [
        (key, name, value)
        for key, owner in _owners(copy).items()
        for name, value in dict(vars(owner)).items()
        if key in before and before[key].get(name, before) is not value and name[:2] != "__"
    ]
    for name in broadcast.loaded() - loaded:
        _effects[name] = _Effects(dict(importer.from_source), assigned)


def kept_modules(broadcasts: Collection[str]) -> Imported:
    """For a job that refers to these."""
    return {name: kept for each in _of(broadcasts) for name, kept in each.modules.items()}


def replay(copy: Copy, broadcasts: Collection[str]) -> None:
    owners = _owners(copy)
    for effects in _of(broadcasts):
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
