"""Decides, without planning a job, whether it is large enough to start on Ray."""

from collections.abc import Iterator
from dataclasses import replace

from rayreduce.context import TaskContext
from rayreduce.fs.listing import glob, is_hidden
from rayreduce.fs.stores import store_of
from rayreduce.fs.uris import join
from rayreduce.sizes import MiB
from rayreduce.spec.program import Source, Stage
from rayreduce.tasks.inputs import find_all

_ONE_MAP = 2 * MiB  # the smallest split that a plan chooses
_LARGE_FILE = 16 * MiB  # a file this large is worth starting Ray for, even if it cannot be split
# To look at: on an object store each one costs a request, made one at a time here.
_MOST_SOURCES = 32


def is_large(stage: Stage) -> bool:
    """Whether the input clearly needs Ray. It stops listing files as soon as it knows.

    A large job that this misses starts inline and moves to Ray later.
    """
    one_map = int(stage.job.split_size or _ONE_MAP)
    files = total = 0
    for size in _sizes(stage):
        files, total = files + 1, total + size
        if total > one_map and (files > 1 or total > _LARGE_FILE):
            return True
    return False


def check_sources(stage: Stage) -> None:
    """Refuse a first input that is missing or empty, without waiting for Ray to start."""
    next(_sizes(stage), None)


def _sizes(stage: Stage) -> Iterator[int]:
    for source in stage.sources[:_MOST_SOURCES]:
        is_empty = source.route.reads_files
        for size in _sizes_in(source):
            is_empty = False
            yield size
        if is_empty:  # let the format report what is wrong, if anything is
            find_all(replace(stage, sources=(source,)), TaskContext())


def _sizes_in(source: Source) -> Iterator[int]:
    for match in glob(source.location) if source.route.reads_files else ():
        if not match.is_folder:
            yield match.size
            continue
        for name, entry in store_of(match.location).listing(join(match.location, ""), True):
            if not (entry.is_folder or entry.is_dead_link or is_hidden(name)):
                yield entry.size
