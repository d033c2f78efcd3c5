"""Restores the driver's process settings after an inline job.

Settings belong to the whole process, so restoring one could undo another thread's change. They are
therefore restored only if the job had the process to itself, and Ray did not start meanwhile.
"""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rayreduce import session
from rayreduce.runtime.baseline import Baseline, reseed
from rayreduce.tasks.code import watching
from rayreduce.tasks.code.importer import is_users_module
from rayreduce.tasks.code.ownership import runs_users_code
from rayreduce.tasks.concurrency.loop import SHARED_LOOP

_OUR_POOLS = ("fetch_", "write_", "merge_", SHARED_LOOP)
_JOB_THREADS = "job-"


@contextmanager
def settings_restored() -> Iterator[None]:
    others = set(threading.enumerate()) - {threading.current_thread()}
    if threading.current_thread() is not threading.main_thread() or _may_interfere(others):
        yield
        return
    with session.between_starts() as earlier_starts:
        baseline = Baseline()
    generators = [(random.setstate, random.getstate())]
    if numpy_random := sys.modules.get("numpy.random"):
        generators.append((numpy_random.set_state, numpy_random.get_state(legacy=False)))
    reseed()  # as in a slot. Otherwise each job would draw the same numbers.
    with ExitStack() as stack:
        stack.enter_context(watching.loads.watched(lambda _: baseline.keeping_load()))
        stack.enter_context(
            watching.imports.watched(
                lambda name: None if is_users_module(name) else baseline.keeping
            )
        )
        try:
            yield
        finally:
            with session.between_starts() as starts:
                if not _may_interfere(others):
                    if starts == earlier_starts:
                        baseline.restore()
                    for set_state, state in generators:
                        set_state(state)


def _may_interfere(threads: set[threading.Thread]) -> bool:
    """Whether any of `threads` may change settings. Libraries' daemon threads do not count."""
    frames = sys._current_frames()
    return any(
        not (thread.daemon or thread.name.startswith(_OUR_POOLS))
        or thread.name.startswith(_JOB_THREADS)
        or runs_users_code(frames.get(thread.ident or 0))
        for thread in threads
    )
