"""What a suite is made of, and how suites are found."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

import benchmarks
from benchmarks.harness.answers import Answer, lines_in_any_order
from benchmarks.harness.cache import Data, Dataset

Run = Callable[[Path, Path], object]
"""Reads the first path and writes the second, which does not exist yet. The call is timed, unless
it returns a float: the seconds that it measured itself."""


class Goal:
    """To be `times` as fast as the fastest of `peers`. "Within 1.5x" is `Goal(1 / 1.5, ...)`."""

    def __init__(self, times: float, *peers: str) -> None:
        self.times, self.peers = times, peers


@dataclass(frozen=True)
class Traffic:
    """A count of bytes on the wire, and the goal to send `at_most` that share of `peer`'s."""

    count: Callable[[], int]
    """The bytes so far. It is read before and after each timed run."""
    at_most: float
    peer: str


@dataclass(frozen=True)
class Growth:
    """The goal to take `at_most` that many times as long as we do in the smaller row `over`."""

    over: str
    at_most: float


@dataclass(frozen=True)
class Row:
    """One job, timed side by side."""

    name: str
    title: str
    data: Dataset
    runs: Mapping[str, Run]
    """By contender, ours first. A contender is `ENGINE` or `ENGINE:LABEL`."""
    goals: Sequence[Goal] = ()
    answer: Callable[[Path], Answer] = lines_in_any_order
    unchecked: Sequence[str] = ()
    """The contenders that do only part of the job, and so have no answer."""
    optional: Sequence[str] = ()
    """The contenders that run only when `--only` names them."""
    size: float = 1
    """A factor on the scale of the data."""
    records: int | None = None
    """How many the job handles at scale 1, to show the time for each."""
    warm_up: bool = True
    """Whether each contender first runs, untimed, on a hundredth of the usual data."""
    traffic: Traffic | None = None
    growth: Growth | None = None

    @property
    def ours(self) -> str:
        return next(iter(self.runs))

    def source(self, data: Data) -> Path:
        return self.data(replace(data, scale=data.scale * self.size))

    def warm_up_source(self, data: Data) -> Path:
        return self.data(replace(data, scale=min(data.scale * self.size, 0.01)))


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Probe:
    """A measurement that is not a race. It is called once, with an empty scratch folder."""

    name: str
    title: str
    measure: Callable[[Data, Path], Iterable[Figure]]
    engine: str | None = None
    """The engine to have running. With none, the probe has a process to itself."""


def engine_of(contender: str) -> str:
    return contender.partition(":")[0]


def suite_names() -> list[str]:
    modules = pkgutil.iter_modules(benchmarks.__path__)
    return [each.name for each in modules if not each.ispkg and not each.name.startswith("_")]


def rows_of(suite: str) -> Sequence[Row | Probe]:
    return getattr(importlib.import_module(f"benchmarks.{suite}"), "ROWS", ())


def select(names: Iterable[str]) -> list[tuple[str, Row | Probe]]:
    """The rows that have these names, or are in suites that do, each with its suite."""
    chosen = {}
    for name in names:
        if name in suite_names():
            found = [(name, row) for row in rows_of(name)]
        else:
            found = [(s, row) for s in suite_names() for row in rows_of(s) if row.name == name]
        if not found:
            raise click.UsageError(f"No suite or row is called {name!r}. --list shows them all.")
        chosen |= {row.name: (suite, row) for suite, row in found}
    return list(chosen.values())
