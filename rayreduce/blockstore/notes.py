"""Marker files in RAYREDUCE_HOME/unfinished, for cleaning up after a killed `put` or `get`.

They are optional: a command still works if the home cannot be written.
"""

import atexit
import hashlib
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rayreduce.blockstore.locks import hold, holder
from rayreduce.home import home

_kept: list[str] | None = None
"""Inside `kept_until_exit`: the notes of successful copies, to be deleted at exit."""


def note_commit(source: str, target: str) -> None:
    """Record that a folder's copy is about to be committed, until `forget_commit`."""
    with suppress(OSError):
        _make_folder()
        _commit_note(source, target).touch()


def is_commit_noted(source: str, target: str) -> bool:
    return os.path.exists(_commit_note(source, target))


def forget_commit(source: str, target: str) -> None:
    if _kept is None:
        _delete([str(_commit_note(source, target))])
    else:
        _kept.append(str(_commit_note(source, target)))


@contextmanager
def kept_until_exit() -> Iterator[None]:
    """Wrap a whole command, so that its notes are deleted only as the process exits.

    Python and Ray take a while to shut down, and a command killed then looks unfinished to its
    user. So the notes are deleted last, and the process exits straight afterwards.
    """
    global _kept
    _kept = []
    has_ended_well = False

    def leave() -> None:
        if has_ended_well and _kept:
            _delete(_kept)
            os._exit(0)

    atexit.register(leave)  # registered first, so that it runs after all later exit handlers
    yield
    has_ended_well = True


@contextmanager
def temporary(paths: Collection[str]) -> Iterator[None]:
    """Delete these local paths afterwards. If this process is killed, the next caller does."""
    with ExitStack() as stack:
        with suppress(OSError):
            _make_folder()
            _collect_temporaries()
            note = _folder() / f"temporary-{secrets.token_hex(8)}"
            stack.callback(_delete, [str(note)])
            stack.enter_context(hold(note, "".join(f"{path}\0" for path in paths)))
        stack.callback(_delete, paths)
        yield


def _collect_temporaries() -> None:
    for note in _folder().glob("temporary-*"):
        with suppress(OSError):
            # A note is locked before it is written. A path with no NUL after it was cut short.
            if (text := note.read_bytes()) and holder(note) is None:
                _delete([*map(os.fsdecode, text.split(b"\0")[:-1]), str(note)])


def _delete(paths: Collection[str]) -> None:
    for path in paths:
        if os.path.isdir(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(OSError):
                os.unlink(path)


def _commit_note(source: str, target: str) -> Path:
    return _folder() / f"commit-{hashlib.sha256(ascii((source, target)).encode()).hexdigest()[:32]}"


def _folder() -> Path:
    return home() / "unfinished"


def _make_folder() -> None:
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
