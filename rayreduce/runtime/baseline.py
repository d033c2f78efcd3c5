"""A snapshot of a process's settings before a job, to be restored after it.

Changes made by importing a library or by a broadcast's `load` are added to the snapshot, since
neither runs a second time.
"""

import decimal
import gc
import io
import logging
import os
import random
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import pyarrow

from rayreduce.runtime.environment import set_variables, umask
from rayreduce.tasks.code import settings
from rayreduce.tasks.code.settings import Setting

_SIGNALS = [
    signal.Signals[f"SIG{name}"]
    for name in ("ALRM", "CHLD", "HUP", "INT", "PIPE", "PROF", "QUIT", "TERM", "USR1", "USR2")
]
_NEW_LOGGER = (logging.NOTSET, (), (), True, False)
_STREAMS = ("stdin", "stdout", "stderr")


class Baseline:
    def __init__(self, more: Mapping[str, Setting] | None = None) -> None:
        self._settings = {**_SETTINGS, **(more or {})}
        self._values = self._read()
        self._lock = threading.Lock()

    def restore(self) -> None:
        for name, value in self._read().items():
            if value != self._values[name]:
                self._settings[name].write(self._values[name])

    @contextmanager
    def keeping(self, but: Collection[str] = ()) -> Iterator[None]:
        """Add changes made in this context to the baseline, except to the settings in `but`."""
        before = self._read()
        try:
            yield
        finally:
            with self._lock:
                for name, after in self._read().items():
                    if after != before[name] and name not in but:
                        self._values[name] = _changed(self._values[name], before[name], after)

    def keeping_load(self) -> AbstractContextManager[None]:
        """Like `keeping`, for a broadcast's `load`, but without its environment variables.

        They may hold a password, so they are set again only for jobs that use the broadcast.
        """
        return self.keeping(but=("environment", "time zone"))

    def _read(self) -> dict[str, Any]:
        return {name: setting.read() for name, setting in self._settings.items()}


def _changed(value: Any, before: Any, after: Any) -> Any:
    """`value`, with the change that led from `before` to `after`."""
    if isinstance(value, dict):
        return value | {k: v for k, v in after.items() if k not in before or before[k] != v}
    if isinstance(value, list):
        new = [item for item in after if item not in before and item not in value]
        first = [item for item in after[: len(new)] if item in new]
        return [*first, *value, *(item for item in new if item not in first)]
    return after


def reseed() -> None:
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _folder() -> str | None:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


def _set_folder(folder: str | None) -> None:
    with suppress(FileNotFoundError):
        os.chdir(folder or os.curdir)


def _set_environ(environ: dict[str, str]) -> None:
    changed = {name for name, _ in environ.items() ^ os.environ.items()}
    set_variables({name: environ.get(name) for name in changed})


def _loggers() -> dict[str, Any]:
    states = {
        name: (each.level, tuple(each.handlers), tuple(each.filters), each.propagate, each.disabled)
        for name, each in settings.loggers().items()
    }
    return {name: state for name, state in states.items() if state != _NEW_LOGGER}


def _set_loggers(states: dict[str, Any]) -> None:
    for name, logger in settings.loggers().items():
        state = states.get(name, _NEW_LOGGER)
        level, handlers, filters, logger.propagate, logger.disabled = state
        logger.handlers, logger.filters = list(handlers), list(filters)
        if logger.level != level:
            logger.setLevel(level)


def _set_signals(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


def restore_streams(streams: dict[str, Any]) -> None:
    for name, stream in streams.items():
        other = getattr(sys, name)
        setattr(sys, name, stream)
        if other is not stream and type(other) is io.TextIOWrapper:
            with suppress(ValueError, AttributeError):
                if other.buffer is stream.buffer and other is not getattr(sys, f"__{name}__"):
                    other.detach()  # or it would close the buffer when it is freed


def _attributes(owner: object, *names: str) -> Setting:
    def write(values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(owner, name, value)

    return Setting(lambda: {name: getattr(owner, name) for name in names}, write)


def _set_path(path: list[str]) -> None:
    sys.path[:] = path


def _start_method() -> str | None:
    get = getattr(sys.modules.get("multiprocessing"), "get_start_method", None)
    return get(allow_none=True) if get else None


def _pandas_options() -> dict[str, Any]:
    """The pandas options that are not at their defaults. pandas has no public list of them."""
    config = sys.modules.get("pandas._config.config")
    changed = {}
    for name, option in list(getattr(config, "_registered_options", {}).items()):
        value = getattr(config, "_global_config", {})
        for part in name.split("."):
            value = value.get(part, {})
        if value is not option.defval and value != option.defval:
            changed[name] = value
    return changed


def _set_pandas_options(options: dict[str, Any]) -> None:
    pandas = sys.modules["pandas"]
    with warnings.catch_warnings(action="ignore"):
        for name in _pandas_options().keys() - options.keys():
            pandas.reset_option(f"^{name}$")
        for name, value in options.items():
            pandas.set_option(name, value)


_SETTINGS = settings.SHARED | {
    "environment": Setting(lambda: dict(os.environ), _set_environ),
    "time zone": Setting(lambda: (time.tzname, os.environ.get("TZ")), lambda _: time.tzset()),
    "folder": Setting(_folder, _set_folder),
    "umask": Setting(umask, os.umask),
    "path": Setting(lambda: sys.path[:], _set_path),
    "streams": Setting(lambda: {name: getattr(sys, name) for name in _STREAMS}, restore_streams),
    "signals": Setting(lambda: {each: signal.getsignal(each) for each in _SIGNALS}, _set_signals),
    "loggers": Setting(_loggers, _set_loggers),
    "logging disabled": Setting(lambda: logging.root.manager.disable, logging.disable),
    "warnings": Setting(lambda: list(warnings.filters), settings.set_filters),
    "decimal defaults": _attributes(decimal.DefaultContext, "prec", "rounding", "Emin", "Emax"),
    "socket timeout": Setting(socket.getdefaulttimeout, socket.setdefaulttimeout),
    "collector": Setting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()),
    "collector thresholds": Setting(gc.get_threshold, lambda each: gc.set_threshold(*each)),
    "arrow threads": Setting(pyarrow.cpu_count, pyarrow.set_cpu_count),
    "start method": Setting(
        _start_method, lambda name: sys.modules["multiprocessing"].set_start_method(name, True)
    ),
    "pandas options": Setting(_pandas_options, _set_pandas_options),
}
