"""Keeps old module names importable, because pickles from earlier releases refer to them."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

_RENAMED = {
    "csv_input": "csv.input",
    "csv_layout": "csv.layout",
    "csv_output": "csv.output",
    "csv_parser": "csv.parser",
    "csv_rows": "csv.rows",
    "sequence_output": "sequence_file.output",
}


def classes_in(*modules: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which finds a class in these modules of `formats`."""

    def find(name: str) -> Any:
        for each in modules if name[:1].isupper() else ():
            if found := getattr(import_module(f"{__package__}.{each}"), name, None):
                return found
        raise AttributeError(name)

    return find


def register_old_names() -> None:
    for old, new in _RENAMED.items():
        module = ModuleType(f"{__package__}.{old}")
        vars(module)["__getattr__"] = classes_in(new)
        sys.modules[module.__name__] = module
