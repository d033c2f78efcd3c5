"""The disk under Ray's session folder, where slots keep their files and the object store spills."""

import shutil
import struct
from contextlib import suppress
from pathlib import Path

import psutil

from rayreduce import ray_internals
from rayreduce.sizes import MiB

_LAST_ROOM = 16 * MiB  # with less, a segment may not fit
_HEADER = struct.Struct("<3Q")  # of a spilled object: the lengths of its three parts


def is_full() -> bool:
    return shutil.disk_usage(ray_internals.session_folder()).free < _LAST_ROOM


def make_room() -> None:
    """If the disk is full, remove Ray's half-written spill files.

    Ray never removes them, so the disk would stay full and no slot could start to clean up.
    """
    if is_full():
        remove_torn_files(Path(ray_internals.session_folder()))


def remove_torn_files(session_folder: Path) -> None:
    torn = list(filter(_is_torn, session_folder.glob("ray_spilled_objects*/*-multi-*")))
    if not torn:
        return
    being_written: set[str] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            being_written.update(file.path for file in process.open_files())
    for path in torn:
        if str(path.resolve()) not in being_written and _is_torn(path):
            path.unlink(missing_ok=True)


def _is_torn(path: Path) -> bool:
    """Whether a spill file has fewer whole objects than its name says."""
    try:
        with path.open("rb") as file:
            for _ in range(int(path.name.rpartition("-")[2])):
                file.seek(sum(_HEADER.unpack(file.read(_HEADER.size))), 1)
            return file.tell() > path.stat().st_size
    except struct.error:
        return True
    except (OSError, ValueError):
        return False
