"""A job's settings, checked when it is built."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.protocols import InputFormat, OutputFormat
from rayreduce.fs.uris import absolute, name_of
from rayreduce.sizes import MiB, format_size, parse_size
from rayreduce.spec.aggregators import Aggregator, Count, Mean
from rayreduce.spec.partitioners import Partitioner, RangePartitioner
from rayreduce.spec.resources import describe, parse_resources
from rayreduce.spec.roles import Transform, batching_of, hook_of, is_async, is_cogroup, needs_loop
from rayreduce.spec.runtime_env import check_keys
from rayreduce.spec.work import StageSettings


class _WithSetup(Protocol):
    """A callable object with `setup`.

    It may take any arguments, because type checkers do not see a decorator on a class.
    """

    def setup(self) -> Any: ...
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...


Role = Callable[[Any, Any], Any] | Transform | _WithSetup
Location = str | os.PathLike[str]

MAX_REDUCERS = 100_000  # part names have five digits, so that they sort in order
DEFAULT_TASK_MEMORY = 512 * MiB
DEFAULT_CONCURRENCY = 32  # for an async mapper or reducer
MAX_CONCURRENCY = 100_000
MAX_OUTPUTS = 100
BAD_RECORDS = "bad_records"
_OUTPUT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_ROLES = ("mapper", "combiner", "reducer")
_RESOURCES = ("map_resources", "reduce_resources")


@dataclass(frozen=True)
class Input:
    """One input with its own `format` or `mapper`, which it uses instead of the job's."""

    source: Any = field(repr=False)  # a URL may hold a password
    format: InputFormat | None = None
    mapper: Role | None = None

    def __post_init__(self) -> None:
        _check_format("format", self.format, ("find", "reader"), "rr.CsvInput()")
        _check_mapper(self.mapper)


@dataclass(frozen=True)
class JobSpec:
    mapper: Role | None = None
    reducer: Role | None = None
    _: KW_ONLY
    combiner: Role | None = None
    partitioner: Partitioner | Callable[[Any, int], int] | None = None
    input_format: InputFormat | None = None
    output_format: OutputFormat | None = None
    outputs: Mapping[str, OutputFormat] | None = None
    reducers: int | None = None
    sort_values: bool | Callable[[Any], Any] | None = False
    split_size: int | str | None = None
    task_memory: int | str | None = None
    map_resources: Mapping[str, float | str] | None = None
    reduce_resources: Mapping[str, float | str] | None = None
    concurrency: int | None = None
    max_attempts: int = 4
    task_timeout: float = 600
    max_bad_records: int | float = 0
    speculative: bool = True
    files: Mapping[str, Location] | Iterable[Location] | Location | None = None
    runtime_env: Mapping[str, Any] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        for name in ("reducers", "concurrency", "max_attempts", "task_timeout", "max_bad_records"):
            if isinstance(value := getattr(self, name), np.generic):
                object.__setattr__(self, name, value.item())
        self._check_roles()
        self._check_numbers()
        _check_format("input_format", self.input_format, ("find", "reader"), "rr.TextInput()")
        _check_format("output_format", self.output_format, ("writer",), "rr.TextOutput()")
        if self.outputs is not None:
            object.__setattr__(self, "outputs", _checked_outputs(self.outputs))
        _require("name", self.name, isinstance(self.name, str | None), "text")
        is_mapping = isinstance(self.runtime_env, Mapping | None)
        _require("runtime_env", self.runtime_env, is_mapping, "a dict, as Ray takes it")
        check_keys(self.runtime_env or {})
        for size in ("split_size", "task_memory"):
            if getattr(self, size) is not None:
                object.__setattr__(self, size, parse_size(getattr(self, size), size))
        for needs in _RESOURCES:
            if getattr(self, needs) is not None:
                object.__setattr__(self, needs, parse_resources(getattr(self, needs), needs))
        object.__setattr__(self, "files", _named_files(self.files))

    def _check_roles(self) -> None:
        _check_mapper(self.mapper)
        _check_role("reducer", self.reducer, "key, values")
        _check_role("combiner", self.combiner, "key, values")
        if not isinstance(self.partitioner, Partitioner):
            _check_function("partitioner", self.partitioner, "key, reducers")
        if not isinstance(self.sort_values, bool):
            _check_function("sort_values", self.sort_values, "value")
        combiner = self.combiner
        if isinstance(combiner, Aggregator) and not combiner.closed and combiner != self.reducer:
            raise RayReduceError(
                f"rr.{combiner!r} cannot be a combiner, which may run any number of times. "
                "Make it the reducer: it combines by itself."
            )
        if combiner and combiner != self.reducer and isinstance(self.reducer, Count | Mean):
            raise RayReduceError(
                f"rr.{self.reducer!r} would count the combiner's output, not the mapper's. "
                "Leave out the combiner: it combines by itself."
            )
        reduce_side = ("reducer", "combiner", "sort_values", "reduce_resources")
        for needless in reduce_side if self.reducers == 0 else ():
            if getattr(self, needless):
                raise RayReduceError(
                    f"reducers=0 makes the job map-only, so its {needless} would be ignored. "
                    "Leave out one or the other."
                )

    def _check_numbers(self) -> None:
        reducers, attempts = self.reducers, self.max_attempts
        timeout, bad = self.task_timeout, self.max_bad_records
        valid = reducers is None or (type(reducers) is int and 0 <= reducers <= MAX_REDUCERS)
        _require("reducers", reducers, valid, f"a whole number from 0 to {MAX_REDUCERS:,}")
        _require("max_attempts", attempts, type(attempts) is int and attempts > 0, "1 or more")
        calls = self.concurrency
        valid = calls is None or (type(calls) is int and 1 <= calls <= MAX_CONCURRENCY)
        _require("concurrency", calls, valid, f"a whole number from 1 to {MAX_CONCURRENCY:,}")
        valid = type(timeout) in (int, float) and timeout > 0
        _require("task_timeout", timeout, valid, "a positive number of seconds")
        valid = (type(bad) is int and bad >= 0) or (type(bad) is float and 0 <= bad <= 1)
        _require("max_bad_records", bad, valid, "a count (an int) or a fraction from 0.0 to 1.0")

    def check_inputs(self, count: int) -> None:
        """Refuse a cogroup reducer that does not take that many inputs."""
        if is_cogroup(self.reducer):
            setting = f"With {count} {'inputs' if count > 1 else 'input'}, the reducer"
            names = (f"input{number + 1}" for number in range(count))
            _check_parameters(setting, self.reducer, ", ".join(["key", *names]))

    @property
    def memory(self) -> int:
        return int(self.task_memory or DEFAULT_TASK_MEMORY)

    def concurrency_of(self, role: object) -> int:
        """How many calls of a mapper or a reducer may be in flight in a task.

        If the job has an async role, `concurrency` is meant for that one, and a plain role gets 1.
        """
        if is_async(role):
            return self.concurrency or DEFAULT_CONCURRENCY
        if is_async(self.mapper) or is_async(self.reducer):
            return 1
        return self.concurrency or 1

    @property
    def title(self) -> str:
        role = self.mapper or self.reducer
        default = getattr(role, "__name__", type(role).__name__) if role else "identity"
        return self.name or default

    def settings(self) -> StageSettings:
        return StageSettings(
            name=self.title,
            max_attempts=self.max_attempts,
            task_timeout=self.task_timeout,
            max_bad_records=self.max_bad_records,
            speculative=bool(self.speculative),
            task_memory=self.memory,
            combines=self.combiner is not None or isinstance(self.reducer, Aggregator),
            own_roles=tuple(role for role in _ROLES if is_own_role(getattr(self, role))),
            shown=self._shown(),
            samples=isinstance(self.partitioner, RangePartitioner),
            **{needs: getattr(self, needs) or {} for needs in _RESOURCES},
        )

    def _shown(self) -> dict[str, str]:
        """The settings as the history shows them.

        Objects and the `runtime_env` appear by name only, since they may hold passwords.
        """
        names = (*_ROLES, "partitioner", "sort_values", "input_format", "output_format", "reducers")
        given = {name: getattr(self, name) for name in names}
        shown = {
            name: _shown_setting(it)
            for name, it in given.items()
            if it is not None and it is not False
        }
        if self.split_size:
            shown["split_size"] = format_size(int(self.split_size))
        if self.concurrency:
            shown["concurrency"] = str(self.concurrency)
        for name in _RESOURCES:
            if needs := getattr(self, name):
                shown[name] = describe(needs)
        for name in ("outputs", "files", "runtime_env"):
            if named := getattr(self, name):
                shown[name] = ", ".join(map(str, named))
        return shown


def _shown_setting(setting: object) -> str:
    if isinstance(setting, int):
        return str(setting)
    return str(getattr(setting, "__name__", type(setting).__name__))


def is_own_role(role: object) -> bool:
    return role is not None and not str(getattr(role, "__module__", "")).startswith("rayreduce.")


def _require(setting: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise RayReduceError(f"{setting} must be {expected}, not {brief(value)}.")


def _check_instance(setting: str, value: object) -> None:
    if isinstance(value, type):
        name = value.__name__
        raise RayReduceError(f"{setting} is the class {name}. Pass an instance: {name}().")


def _check_format(setting: str, format: object, methods: Iterable[str], example: str) -> None:
    _check_instance(setting, format)
    valid = format is None or all(hasattr(format, method) for method in methods)
    _require(setting, format, valid, f"a format, such as {example}")


def _checked_outputs(outputs: Mapping[str, OutputFormat]) -> dict[str, OutputFormat]:
    valid = isinstance(outputs, Mapping) and len(outputs) <= MAX_OUTPUTS
    _require("outputs", outputs, valid, f"a dict of up to {MAX_OUTPUTS} formats, by name")
    taken = {BAD_RECORDS}
    for name, format in outputs.items():
        valid = isinstance(name, str) and _OUTPUT_NAME.fullmatch(name) is not None
        _require("An output's name", name, valid, "a word of letters, digits, _ and -")
        if name.lower() in taken:
            raise RayReduceError(f"The job already has an output called {name.lower()}.")
        taken.add(name.lower())
        _check_format(f"The output {name}", format or (), ("writer",), "rr.JsonLinesOutput()")
    return dict(outputs)


def _check_mapper(mapper: Role | None) -> None:
    _require("mapper", mapper, not isinstance(mapper, Aggregator), "a function of (key, value)")
    _check_role("mapper", mapper, "key, value")


def _check_role(setting: str, role: Role | None, parameters: str) -> None:
    _check_instance(setting, role)
    if isinstance(role, Transform):
        return
    _check_hooks(setting, role)
    batching = batching_of(role)
    if is_cogroup(role):
        if batching or setting != "reducer":
            what = f"batch {setting}" if batching else setting
            raise RayReduceError(f"rr.cogroup marks a reducer of records, not a {what}.")
        return  # `check_inputs` checks its parameters at each run
    _check_function(setting, role, "batch" if batching else parameters)
    if batching and batching.size and setting != "mapper":
        raise RayReduceError(
            f"A batch {setting} receives whole groups, so it cannot have a size. Leave it out."
        )


def _check_hooks(setting: str, role: object) -> None:
    """Refuse a hook whose pairs would be lost."""
    if _yields(hook_of(role, "setup")):
        raise RayReduceError(f"The {setting}'s setup cannot yield. Yield those pairs in cleanup.")
    method = role.func if isinstance(role, partial) else role
    if inspect.ismethod(method) and _yields(hook_of(method.__self__, "cleanup")):
        raise RayReduceError(
            f"The {setting} is a method, so its object's cleanup() would never be called. "
            "Name the method __call__, and pass the object itself."
        )


def _yields(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _check_function(setting: str, function: Any, parameters: str) -> None:
    if function is None:
        return
    if setting == "partitioner":  # a class such as `int` is a fine sort key
        _check_instance(setting, function)
    _require(setting, function, callable(function), f"a function of ({parameters})")
    if setting not in ("mapper", "reducer") and needs_loop(function):
        raise RayReduceError(
            f"The {setting} is async, which only a mapper or a reducer can be. "
            "Make it a plain function."
        )
    _check_parameters(setting, function, parameters)


def _check_parameters(setting: str, function: Any, parameters: str) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters.split())
    except ValueError:  # some built-ins have no signature
        pass
    except TypeError as error:
        raise RayReduceError(
            f"{setting} must be a function of ({parameters}), but: {error}."
        ) from None


def _named_files(files: Any) -> dict[str, str]:
    if isinstance(files, Mapping):
        pairs = [(name, absolute(path)) for name, path in files.items()]
    else:
        paths = [files] if isinstance(files, str | os.PathLike) else files or ()
        pairs = [(name_of(path.rstrip("/")), path) for path in map(absolute, paths)]
    named: dict[str, str] = {}
    for name, path in pairs:
        plain = isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\0"} & {*name}
        _require("A name in files", name, plain, "a plain file name")
        if named.setdefault(name, path) != path:
            raise RayReduceError(
                f"Two of the job's files are called {name}. Pass a dict to give each its own name."
            )
    return named
