"""Captures what a slot prints, from Python, C or a child process.

It goes to a file rather than a pipe, so that a writer never waits and a dead slot's output can
still be read. The file's header holds the number of the slot's current attempt, and the offset up
to which it has been read.
"""

import codecs
import os
import secrets
import shutil
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rayreduce import ray_internals
from rayreduce.history.writer import WHOLE_LOG
from rayreduce.runtime.record import shorten
from rayreduce.sizes import KiB

_HEADER = struct.Struct("<QQ")
_READ_LIMIT = 256 * KiB  # for each heartbeat, once an attempt has printed more than a job keeps
_NODE_DIGITS = 5  # taken from the end, since the ids of Ray's fake cloud all begin alike


def slot_name(role: str, node: str) -> str:
    return f"{role}-{node[-_NODE_DIGITS:]}-{secrets.token_hex(3)}"


def slot_folder(slot: str) -> str:
    """The folder for a slot's output and temporary files. `remove_slot_folder` removes it."""
    name = slot.partition("-")[2]  # kept short, since the path of a Unix socket has a small limit
    return os.path.join(ray_internals.session_folder(), name)


def clear_node(node: str) -> None:
    """Remove the folders of slots that died with an earlier TaskTracker."""
    for folder in Path(ray_internals.session_folder()).glob(f"{node[-_NODE_DIGITS:]}-??????"):
        shutil.rmtree(folder, ignore_errors=True)


def _path(slot: str) -> str:
    return os.path.join(slot_folder(slot), "printed")


class Capture:
    def __init__(self, slot: str) -> None:
        self._file = os.open(_path(slot), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        self._reader = _Reader(self._file)
        self._serial = 0
        self._rewind()
        self._appender = os.open(_path(slot), os.O_WRONLY | os.O_APPEND)
        self._redirect()

    def begin_attempt(self) -> None:
        self._serial += 1
        self._reader = _Reader(self._file)
        self._rewind()
        self._redirect()  # an earlier attempt may have pointed them elsewhere

    def _redirect(self) -> None:
        for descriptor in (1, 2):
            os.dup2(self._appender, descriptor)

    def read(self) -> str:
        """What is new since the last call."""
        # `echo ... > /dev/stderr` opens the file anew, and empties it.
        was_emptied = os.pread(self._file, _HEADER.size, 0) != self._header
        start, end = 0 if was_emptied else self._offset, os.fstat(self._file).st_size
        if end <= start:
            return ""
        text = self._reader.read(start, end)
        # Rewinding loses what is printed meanwhile, so it is done only when output is being dropped
        # anyway, or the file was emptied.
        if was_emptied or (not self._reader.room and end > 4 * _READ_LIMIT):
            self._rewind()
        else:
            self._move_to(end)
        return text

    def _rewind(self) -> None:
        os.ftruncate(self._file, _HEADER.size)
        self._move_to(_HEADER.size)

    def _move_to(self, offset: int) -> None:
        self._offset = offset
        with suppress(OSError):  # a full disk is for the task to report
            os.pwrite(self._file, _HEADER.pack(self._serial, offset), 0)
        self._header = os.pread(self._file, _HEADER.size, 0)


class _Reader:
    """Reads one attempt's output: the first `WHOLE_LOG` in full, then only the ends of each
    read."""

    def __init__(self, file: int) -> None:
        self._file = file
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.room = WHOLE_LOG

    def read(self, start: int, end: int) -> str:
        pieces = []
        while self.room and start < end:
            if not (data := os.pread(self._file, min(end - start, self.room), start)):
                break
            pieces.append(self._decoder.decode(data))
            start, self.room = start + len(data), max(self.room - len(pieces[-1]), 0)
        head = os.pread(self._file, max(min(end - start, 4 * _READ_LIMIT), 0), start)
        rest = max(start + len(head), end - 4 * _READ_LIMIT)  # a character has up to four bytes
        ends = self._decoder.decode(head + os.pread(self._file, max(end - rest, 0), rest))
        return "".join([*pieces, shorten(ends, _READ_LIMIT)])


class UnreadOutput(NamedTuple):
    """What a dead slot left in its file."""

    attempts: int
    """How many the slot had begun."""
    text: str


def remove_slot_folder(slot: str) -> UnreadOutput:
    """Remove the folder of a dead slot of this node. Return what it printed and nobody read."""
    try:
        with open(_path(slot), "rb") as file:
            serial, offset = _HEADER.unpack(file.read(_HEADER.size))
            text = _Reader(file.fileno()).read(offset, file.seek(0, 2))
    except (OSError, OverflowError, struct.error):
        serial, text = 0, ""
    shutil.rmtree(slot_folder(slot), ignore_errors=True)
    return UnreadOutput(serial, text)
