"""Writes what `get` copies under hidden names, and renames it once all of it is whole."""

import errno
import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rayreduce.blockstore import notes
from rayreduce.blockstore.copying import Create


@contextmanager
def stage_locally(files: Collection[str], folders: Collection[str]) -> Iterator[Create]:
    """Create local files and folders, which appear only if the `with` block succeeds.

    Each folder must be listed before those inside it.
    """
    for path in files:
        if os.path.isdir(path):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    new_folders = [path for path in folders if not os.path.isdir(path)]
    for path in new_folders:
        if os.path.lexists(path):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)

    # A new folder is renamed with all that it holds. A hidden name lies beside its target, since
    # a rename cannot cross file systems.
    staged: dict[str, str] = {}
    renames: dict[str, str] = {}
    for path in [*new_folders, *files]:
        above, name = os.path.split(path)
        if above in staged:
            staged[path] = os.path.join(staged[above], name)
        else:
            staged[path] = renames[path] = os.path.join(above, f".rayreduce-{secrets.token_hex(8)}")

    with notes.temporary(renames.values()):
        for above in set(map(os.path.dirname, renames)):
            os.makedirs(above, exist_ok=True)
        for path in new_folders:
            os.mkdir(staged[path])
        yield lambda path: open(staged[path], "xb")  # noqa: SIM115
        # A job's output must not look complete while it is partly old and partly new.
        markers = {path for path in renames if path in files and path.endswith("/_SUCCESS")}
        for path in markers:
            Path(path).unlink(missing_ok=True)
        for path in [*(renames.keys() - markers), *markers]:
            _rename(renames[path], path)


def _rename(source: str, target: str) -> None:
    if os.path.isdir(source) and os.path.isdir(target):  # another process has made it meanwhile
        for name in os.listdir(source):
            _rename(f"{source}/{name}", f"{target}/{name}")
    else:
        os.replace(source, target)
