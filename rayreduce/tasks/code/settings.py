"""The driver's settings that change results. They travel with a job, as they are when it starts."""

import csv
import decimal
import locale
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rayreduce.errors import RayReduceError
from rayreduce.tasks.code import timezone

_LOCALE_CATEGORIES = ("LC_CTYPE", "LC_COLLATE", "LC_TIME", "LC_MONETARY", "LC_NUMERIC")


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    variables: tuple[str, ...] = ()
    """If a `runtime_env` sets one of these variables, the driver's setting is not sent."""


def sent(variables: Collection[str]) -> dict[str, Any]:
    """This thread's settings, in values that any process can unpickle."""
    return {
        "decimal": decimal.getcontext().copy(),
        "numpy errors": {
            kind: "warn" if way in ("call", "log") else way for kind, way in np.geterr().items()
        },
        "numpy printing": _printing(),
    } | {
        name: setting.read()
        for name, setting in _OF_PROCESS.items()
        if not any(variable in variables for variable in setting.variables)
    }


def in_effect() -> str:
    """The settings that change what a job computes, as text that two runs can compare."""
    context, categories = decimal.getcontext(), _locale()
    del categories["LC_CTYPE"]  # which follows the terminal, whatever the program sets
    decimals = context.prec, context.rounding, context.Emin, context.Emax, context.capitals
    zone = timezone.current()
    return repr((decimals, zone.rules or zone.name, categories, _dialects(), _printing()))


def _printing() -> dict[str, int | str]:
    return {k: v for k, v in np.get_printoptions().items() if isinstance(v, int | str)}


def adopt(values: Mapping[str, Any]) -> None:
    """Apply the settings that affect a whole process."""
    for name, setting in _OF_PROCESS.items():
        if name in values:
            setting.write(values[name])


@contextmanager
def for_this_thread(values: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(decimal.localcontext(values.get("decimal")))
        stack.enter_context(np.errstate(**values.get("numpy errors", {})))
        stack.enter_context(np.printoptions(**values.get("numpy printing", {})))
        yield


def _set_argv(argv: list[str]) -> None:
    sys.argv = argv[:]


def _locale() -> dict[str, str]:
    return {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE_CATEGORIES}


def _set_locale(names: Mapping[str, str]) -> None:
    for category, name in names.items():
        try:
            locale.setlocale(getattr(locale, category), name)
        except locale.Error:
            if category != "LC_CTYPE":  # Python sets LC_CTYPE by itself, for the text encoding
                raise RayReduceError(
                    f"The driver's locale {name} is not installed on this node. Install it, or "
                    'leave the locale to the nodes with runtime_env={"env_vars": {"LC_ALL": '
                    '"C.UTF-8"}}.'
                ) from None


def _dialects() -> dict[str, dict[str, Any]]:
    dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    fields = [field for field in dir(next(iter(dialects.values()), 0)) if field[0] != "_"]
    return {name: {f: getattr(each, f) for f in fields} for name, each in dialects.items()}


def _set_dialects(dialects: Mapping[str, Any]) -> None:
    for name in set(csv.list_dialects()).difference(dialects):
        csv.unregister_dialect(name)
    for name, fields in dialects.items():
        csv.register_dialect(name, **fields)


def loggers() -> dict[str, logging.Logger]:
    """Every logger except Ray's, which each process sets up for itself."""
    named = logging.root.manager.loggerDict.copy().items()
    return {"root": logging.root} | {
        name: logger
        for name, logger in named
        if isinstance(logger, logging.Logger) and name.partition(".")[0] != "ray"
    }


def _logging() -> tuple[Any, ...]:
    """The levels, and the format of the root logger's own stream or file."""
    levels = {name: each.level for name, each in loggers().items() if each.level or name == "root"}
    formats = [
        (handler.level, handler.formatter._fmt, handler.formatter.datefmt)
        for handler in logging.root.handlers
        if type(handler).__module__ in ("logging", "logging.handlers")
        and type(handler.formatter) is logging.Formatter
    ]
    return levels, logging.root.manager.disable, formats[:1]


def _set_logging(state: tuple[Any, ...]) -> None:
    levels, disabled, formats = state
    for name, level in levels.items():
        if (logger := logging.getLogger(name)).level != level:
            logger.setLevel(level)
    if logging.root.manager.disable != disabled:
        logging.disable(disabled)
    for level, text, dates in () if logging.root.handlers else formats:
        logging.root.addHandler(handler := logging.StreamHandler())
        handler.setLevel(level)
        for style in "%{$":
            with suppress(ValueError):
                handler.setFormatter(logging.Formatter(text, dates, style))  # type: ignore[arg-type]
                break


class _ByName(type):
    """Matches a warning class by name, so that a filter need not import its library."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return cls.__name__ in map(_full_name, subclass.__mro__)


def _full_name(category: type) -> str:
    if isinstance(category, _ByName):
        return category.__name__
    return f"{category.__module__}.{category.__qualname__}"


@cache
def _category(name: str) -> type:
    return _ByName(name, (Warning,), {})


def _filters() -> list[Any]:
    return [
        (action, message, _full_name(each), *rest)
        for action, message, category, *rest in warnings.filters
        for each in (category if isinstance(category, tuple) else [category])
    ]


def _add_filters(filters: list[Any]) -> None:
    first = [(action, message, _category(name), *rest) for action, message, name, *rest in filters]
    set_filters([*first, *(each for each in warnings.filters if each not in first)])


def set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # this also clears Python's cache of warnings already shown
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


SHARED = {
    "argv": Setting(lambda: sys.argv[:], _set_argv),
    "locale": Setting(_locale, _set_locale, ("LANG", "LC_ALL", *_LOCALE_CATEGORIES)),
    "csv limit": Setting(csv.field_size_limit, csv.field_size_limit),
    "csv dialects": Setting(_dialects, _set_dialects),
    "recursion limit": Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    "int digits": Setting(
        sys.get_int_max_str_digits, sys.set_int_max_str_digits, ("PYTHONINTMAXSTRDIGITS",)
    ),
}
"""The settings that are read and written in the same form, to send or to restore them."""

_OF_PROCESS = SHARED | {
    "time zone": Setting(timezone.current, timezone.adopt, ("TZ",)),
    "logging": Setting(_logging, _set_logging),
    "warnings": Setting(_filters, _add_filters, ("PYTHONWARNINGS",)),
}
