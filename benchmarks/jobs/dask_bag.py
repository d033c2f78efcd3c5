"""Dask's bags, folding where they can: `groupby` is the slow way, as its own manual says."""

from operator import add, iadd, itemgetter
from pathlib import Path

import dask.bag

from benchmarks.jobs.logic import as_line, count_sessions, visit, words


def wordcount(source: Path, output: Path) -> None:
    pairs = dask.bag.read_text(f"{source}/*").map(words).flatten()
    counts = pairs.foldby(itemgetter(0), lambda total, pair: total + pair[1], 0, add)
    counts.map(as_line).to_textfiles(f"{output}/*", last_endline=True)


def frequencies(source: Path, output: Path) -> None:
    """Word count by Dask's own operator for it, with no record functions."""
    counts = dask.bag.read_text(f"{source}/*").map(str.split).flatten().frequencies()
    counts.map(as_line).to_textfiles(f"{output}/*", last_endline=True)


def sessions(source: Path, output: Path) -> None:
    def collect(times, visit):
        times.append(visit[1])
        return times

    visits = dask.bag.read_text(f"{source}/*").map(visit)
    users = visits.foldby(itemgetter(0), collect, list, iadd)
    lines = users.starmap(lambda user, times: f"{user}\t{count_sessions(times)}")
    lines.to_textfiles(f"{output}/*", last_endline=True)
