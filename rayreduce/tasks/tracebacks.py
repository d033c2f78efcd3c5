"""Whose code each frame of a traceback is: ours, a library's or the user's own."""

import os
import site
import sysconfig
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from traceback import FrameSummary, StackSummary, TracebackException

_OUR_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = "/contextlib.py", "/concurrent/futures/_base.py", "/concurrent/futures/thread.py"


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_CODE) or file.endswith(_PLUMBING)


def library_of(file: str) -> str | None:
    """The installed package, or the module of Python's own, that a file belongs to."""
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").removesuffix(">").partition(".")[0]
    if file.endswith((".pyx", ".pxi")):  # Cython gives paths within the library's source
        return _first_name(file)
    for folder in _library_folders():
        if file.startswith(folder):
            return _first_name(file.removeprefix(folder))
    return None


@cache
def _library_folders() -> tuple[str, ...]:
    """The standard library is last, since it may hold the others."""
    folders = site.getusersitepackages(), *site.getsitepackages(), sysconfig.get_path("stdlib")
    return tuple(folder + os.sep for folder in folders)


def _first_name(path: str) -> str:
    return path.lstrip(os.sep).partition(os.sep)[0].partition(".")[0]


class UsersTraceback:
    """An exception's traceback without our frames, and with consecutive library frames folded."""

    def __init__(self, report: TracebackException) -> None:
        self._report = report
        self.origin = next(filter(_others_frames, _chain(report)), report)
        """The exception or, if that is only our wrapper, the one that the user's code raised."""
        self._frames = _others_frames(self.origin)
        libraries = [library_of(frame.filename) for frame in self._frames]
        # If every frame is a library's, the job is itself installed: it is the first one.
        self._job = libraries[0] if libraries and all(libraries) else None

    def own_line(self) -> FrameSummary | None:
        """The last frame in the user's own code.

        Generated code, which has no source, is skipped.
        """
        own = [frame for frame in self._frames if not self._library(frame)]
        return next((frame for frame in reversed(own) if frame.line), own[-1] if own else None)

    def has_more(self) -> bool:
        """Whether the full traceback adds anything to `own_line`."""
        return len(self._frames) > 1 or len(list(_chain(self._report))) > 1

    def format(self) -> str:
        for report in _chain(self._report):
            report.stack = _Printed(self._folded(_others_frames(report)))
        return "".join(self._report.format()).rstrip()

    def _library(self, frame: FrameSummary) -> str | None:
        library = library_of(frame.filename)
        return None if library == self._job else library

    def _folded(self, frames: list[FrameSummary]) -> list[str]:
        lines: list[str] = []
        for is_library, group in groupby(frames, lambda frame: bool(self._library(frame))):
            run = list(group)
            if is_library:
                names = ", ".join(dict.fromkeys(filter(None, map(self._library, run))))
                count = f"{len(run):,} frames" if len(run) > 1 else "1 frame"
                lines.append(f"  [{count} in {names}, ending in {run[-1].name}]\n")
            else:
                lines += StackSummary.from_list(run).format()
        return lines


class _Printed(StackSummary):
    """Stands in for a stack, so that Python still lays out causes and groups."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__()
        self._lines = lines

    def __bool__(self) -> bool:
        return bool(self._lines)

    def format(self, **_: object) -> list[str]:
        return self._lines


def _others_frames(report: TracebackException) -> list[FrameSummary]:
    return [frame for frame in report.stack if not is_ours(frame.filename)]


def _chain(report: TracebackException) -> Iterator[TracebackException]:
    """An exception and all that are printed with it: causes, contexts and group members."""
    waiting = [report]
    while waiting:
        yield (each := waiting.pop())
        earlier = each.__cause__ or (None if each.__suppress_context__ else each.__context__)
        waiting += filter(None, (earlier, *(each.exceptions or ())))
