"""From a command line to a program that can run, or the reason why it cannot."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence

from rayreduce.errors import RayReduceError

_HEAD = 256  # as much of a script as the kernel reads


def launch_arguments(arguments: Sequence[str], folder: str, env: Mapping[str, str]) -> list[str]:
    """`arguments` with the program found: among the job's files first, then on the PATH."""
    name, *rest = arguments
    search, own = _search_path(folder, env), os.path.join(folder, name)
    path: str | None = None
    if os.path.isfile(own):
        path = own
    elif "/" not in name:
        path = shutil.which(name, path=search)
    if not path:
        raise RayReduceError(
            f"The program {name} is neither among the job's files nor on the PATH. Ship it with "
            "the job (-files, or files=) and call it by its base name, or install it on every node."
        )
    if not os.access(path, os.X_OK):
        if os.path.isabs(name) or ".." in name.split("/"):
            raise RayReduceError(f"The program {name} is not executable. Run: chmod +x {name}")
        os.chmod(path, os.stat(path).st_mode | 0o500)  # the job's own copy
    return [*_interpreter(name, path, folder, search), path, *rest]


def check_scripts(arguments: Sequence[str], folder: str, env: Mapping[str, str]) -> None:
    """Raise an error that explains why a shell could not start a script, if the cause is known."""
    for name in re.findall(r"[\w./+-]+", " ".join(arguments)):
        if os.path.isfile(path := os.path.join(folder, name)):
            _interpreter(name, path, folder, _search_path(folder, env))


def _search_path(folder: str, env: Mapping[str, str]) -> str:
    return os.pathsep.join(os.path.join(folder, each) for each in os.get_exec_path(env))


def _interpreter(name: str, path: str, folder: str, search: str) -> list[str]:
    """The arguments to put before a program.

    Explains a bad #! line, which would give only ENOENT.
    """
    if not os.access(path, os.R_OK):
        return []
    with open(path, "rb") as file:
        head = file.read(_HEAD)
    if head.startswith(b"\xef\xbb\xbf#!"):
        raise RayReduceError(
            f"{name} has a byte order mark before its #! line. Save it as UTF-8 without one."
        )
    if not head.startswith(b"#!"):
        return [] if b"\0" in head else ["/bin/sh"]  # as Java and the shells run such a file
    line = os.fsdecode(head[2:].partition(b"\n")[0])
    if "\r" in line:
        raise RayReduceError(
            f"{name} has Windows line endings (CRLF), so its #! line names no interpreter. "
            f"Convert it with: dos2unix {name}"
        )
    needed, *words = line.split() or ["/bin/sh"]
    exists = os.path.exists(os.path.join(folder, needed))
    if (
        exists
        and os.path.basename(needed) == "env"
        and words
        and re.fullmatch(r"\w[\w.+-]*", words[0])
    ):
        needed, exists = words[0], bool(shutil.which(words[0], path=search))
    if not exists:
        raise RayReduceError(
            f"{name} needs the interpreter {needed}, which is not installed. Correct its #! line, "
            "put an interpreter first in the command, or install this one on every node."
        )
    return []
