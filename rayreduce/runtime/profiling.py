"""Where a task's own code spends its time, line by line.

A thread looks at the task's stack some hundreds of times a second. Unlike a tracing profiler it
hardly slows the task, and so does not distort a function that is called for every record.
"""

import linecache
import os
import sys
import sysconfig
import threading
import time
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from functools import cache
from types import CodeType, FrameType
from typing import Any, TypeVar

from rayreduce.masking.shortening import beginning
from rayreduce.scheduler.status import HotLine
from rayreduce.spec.work import TaskReport

Item = TypeVar("Item")

_INTERVAL = 0.002
_LINES = 50  # the most lines that a task reports
_ENGINE_LIBRARIES = sys.stdlib_module_names | {
    *("cloudpickle", "fsspec", "msgpack", "msgspec", "numpy", "pandas", "pyarrow", "ray")
}


@dataclass(frozen=True)
class ProfiledReport(TaskReport):
    profile: tuple[HotLine, ...] = ()


def profiled(work: Generator[Item, None, Any]) -> Generator[Item, None, Any]:
    """`work`, with a profile in its report."""
    thread, over = threading.get_ident(), threading.Event()
    seconds: dict[tuple[CodeType, int], float] = defaultdict(float)

    def sample() -> None:
        before = time.perf_counter()
        while not over.wait(_INTERVAL):
            frame, now = _users_frame(sys._current_frames().get(thread)), time.perf_counter()
            if frame:  # each sample counts for all of the wait, which a call into C may stretch
                seconds[frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno] += now - before
            before = now

    sampler = threading.Thread(target=sample, name="profiler", daemon=True)
    sampler.start()
    try:
        result = yield from work
    finally:
        over.set()
        sampler.join()
    if not isinstance(result, TaskReport):
        return result
    hottest = sorted(seconds.items(), key=lambda item: -item[1])[:_LINES]
    profile = tuple(_line(*place, spent) for place, spent in hottest)
    return ProfiledReport(**vars(result), profile=profile)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    """The frame that a sample is charged to, if any.

    A user's line is charged for the libraries that it calls, but not for time in the engine.
    """
    called = None
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package, file = module.partition(".")[0], frame.f_code.co_filename
        # Frozen, or generated like a dataclass's methods.
        if file.startswith("<") and module != "__main__":
            called = None
        elif package != "rayreduce" or module.startswith("rayreduce.jobs."):
            if not file.startswith(_libraries()):
                return frame
            called = None if package in _ENGINE_LIBRARIES else frame
        elif module != "rayreduce.context":
            return called  # what the engine called may be the job's code, in an installed package
        frame = frame.f_back
    return None


@cache
def _libraries() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _line(code: CodeType, number: int, seconds: float) -> HotLine:
    source = beginning(linecache.getline(code.co_filename, number).strip(), 200)
    return HotLine(code.co_qualname, os.path.basename(code.co_filename), number, source, seconds)
