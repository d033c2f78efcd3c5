"""The layout of a job's package, and how a node unpacks it. No user code is loaded here.

A package is a zip file. A node unpacks it into a folder that all its attempts share, and passes
them a small zip file that holds only the folder's path.
"""

import io
import mmap
import os
import shutil
import time
import zipfile
from contextlib import suppress
from typing import IO

CODE = "code"
BARE = "bare"
"""The member that holds only the job's id and output."""
HELD = "held"
"""The member that lists the broadcasts that the driver holds."""
FINGERPRINTS = "fingerprints"
"""The member that holds the stages' fingerprints, if the job can be resumed."""
FILES = "files/"
SNAPSHOTS = "snapshots/"
"""The broadcast values of a detached job, which cannot ask its driver for them."""
_FOLDER = "folder"


def has_files(package: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(package)) as archive:
        return any(name.startswith((FILES, SNAPSHOTS)) for name in archive.namelist())


def unpack(package: IO[bytes], folder: str) -> bytes:
    """Unpack a package into `folder`, and return the small package that points there."""
    os.makedirs(folder, 0o700, exist_ok=True)
    # Backdate the files, so that `is_unchanged` notices even a write in this second.
    earlier = int(time.time()) - 2
    with zipfile.ZipFile(package) as archive:
        for member in archive.infolist():
            path = archive.extract(member, folder)
            if not member.is_dir():
                os.chmod(path, member.external_attr >> 16 & 0o755 | 0o600)
                os.utime(path, (earlier, earlier))
    return _zipped({_FOLDER: os.fsencode(folder)})


def is_unchanged(path: str, folder: str) -> bool:
    """Whether a file is as it was when it was unpacked into `folder`."""
    unpacked_at = os.path.getmtime(os.path.join(folder, BARE))
    return os.path.exists(path) and os.path.getmtime(path) == unpacked_at


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def only(package: bytes, *names: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(package)) as archive:
        if archive.namelist() == list(names):
            return package
        return _zipped({name: archive.read(name) for name in names})


def read(package: bytes, name: str) -> bytes | mmap.mmap:
    """The content of a member of the package, or empty bytes if there is no such member."""
    if (found := mapped(package, name)) is not None:
        return found
    with zipfile.ZipFile(io.BytesIO(package)) as archive:
        return archive.read(name) if name in archive.namelist() else b""


def mapped(package: bytes, name: str) -> mmap.mmap | None:
    """Map a member of an unpacked package into memory. None if it is packed, or has no member."""
    if folder := folder_of(package):
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"The job's code and files are gone from {folder}.")
        with suppress(FileNotFoundError, ValueError), open(os.path.join(folder, name)) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def folder_of(package: bytes) -> str | None:
    with zipfile.ZipFile(io.BytesIO(package)) as archive:
        return os.fsdecode(archive.read(_FOLDER)) if _FOLDER in archive.namelist() else None


def _zipped(members: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(package := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return package.getvalue()
