"""Measures how much of its split a reader has covered, for the task's progress.

A record's offset may count the file's bytes, its decompressed bytes, or rows.
"""

from typing import Any, BinaryIO

from rayreduce.context import running_task
from rayreduce.formats.containers import Content


class FileRuler:
    def __init__(self, stored: BinaryIO, split: Any) -> None:
        self._stored, self._split = stored, split
        self._content = Content(stored, split.source, split.length)
        self._began = self._reached = split.start
        """Where the content begins in the stored file, and how far that has been read."""
        self.rows: range | None = None
        if (task := running_task()) and _is_reading(task.split, split):
            task.ruler = self

    def enter(self, content: Content) -> None:
        """Count offsets in `content` from now on: the file, its decompressed form, or a member."""
        self._content, self._began, self.rows = content, self._reached, None

    def share(self, offset: float | None) -> float:
        """The share of the split before `offset`. With None, the share that has been read."""
        try:
            return self._share(offset)
        except (OSError, ValueError):  # a download may not know its position
            return 0.0

    def _share(self, offset: float | None) -> float:
        split, (file, _, size, stored) = self._split, self._content
        if file.closed or self._stored.closed:
            return 1.0
        if file is self._stored and not self.rows:
            place = file.tell() if offset is None else offset
        elif file is self._stored:
            return self._of(split.length, offset)
        elif stored:
            self._reached = stored.stop
            place = stored.start + len(stored) * self._of(size, offset)
        else:  # the reader is ahead of the records that it has yielded
            self._reached = self._stored.tell()
            place = self._began + (self._reached - self._began) * self._of(file.tell(), offset)
        return float(place - split.start) / max(int(split.length), 1)

    def _of(self, size: int, offset: float | None) -> float:
        """`offset` as a share of the split's rows or, if it counts bytes, of `size`."""
        if offset is None:
            offset = self._content.file.tell()
        elif self.rows:
            return (offset - self.rows.start) / len(self.rows)
        return min(offset / max(size, 1), 1.0)


def count_rows(split: Any, rows: range) -> None:
    """Say that the offsets of the split's records are the numbers of these rows."""
    task = running_task()
    if task and isinstance(task.ruler, FileRuler) and _is_reading(task.split, split):
        task.ruler.rows = rows


def _is_reading(current: Any, split: Any) -> bool:
    """Whether `split` is the task's own input. A mapper may also read other files itself."""
    return current is not None and bool(current.source == split.source)
