"""The least that a record job can take: its mapper, drained on every core, with no engine."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness import CORES
from benchmarks.jobs import ours

Mapper = Callable[[int, str], Iterator[object]]


def _drain_file(mapper: Mapper, path: Path) -> None:
    with path.open() as lines:
        deque(chain.from_iterable(map(mapper, count(), lines)), maxlen=0)


def _drain(mapper: Mapper, source: Path, output: Path) -> None:
    with get_context("fork").Pool(CORES) as pool:
        pool.map(partial(_drain_file, mapper), source.iterdir(), chunksize=1)


wordcount = partial(_drain, ours.words)
sessions = partial(_drain, ours.visits)
