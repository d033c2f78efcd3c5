"""Small things that many tests want."""

import os
import pty
import subprocess
from contextlib import suppress

import rayreduce as rr
from rayreduce.records.batch import Batch


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_lines(path, lines):
    return write(path, "".join(f"{line}\n" for line in lines))


def write_records(folder, pairs, per_batch=3):
    folder.mkdir(parents=True)
    writer = rr.RecordOutput().writer(str(folder), "part-00000")
    for start in range(0, len(pairs), per_batch):
        writer.write(Batch.of(*zip(*pairs[start : start + per_batch], strict=True)))
    writer.close()
    return folder


def contents(folder):
    """Every file under a folder, hidden ones too."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def on_terminal(command, **options):
    """What a command that succeeds shows on stderr, when that is a terminal."""
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm"}
    process = subprocess.Popen(command, stderr=theirs, env=env, **options)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", 0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert process.wait() == 0
    return shown.decode()


def words(_, line):
    for word in line.split():
        yield word, 1


def total(key, values):
    yield key, sum(values)


def gather(key, values):
    yield key, list(values)
