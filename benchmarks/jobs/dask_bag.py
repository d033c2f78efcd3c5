"""Dask's bags, folding where they can: `groupby` is the slow way, as its own manual says."""

from operator import iadd, itemgetter
from pathlib import Path

import dask.bag

from benchmarks.jobs.logic import as_line, count_sessions, visit


def wordcount(source: Path, output: Path) -> None:
    words = dask.bag.read_text(f"{source}/*").map(str.split).flatten()
    words.frequencies().map(as_line).to_textfiles(f"{output}/*", last_endline=True)


def sessions(source: Path, output: Path) -> None:
    def collect(times, visit):
        times.append(visit[1])
        return times

    visits = dask.bag.read_text(f"{source}/*").map(visit)
    users = visits.foldby(itemgetter(0), collect, list, iadd)
    lines = users.starmap(lambda user, times: f"{user}\t{count_sessions(times)}")
    lines.to_textfiles(f"{output}/*", last_endline=True)
