"""Small things that many tests want."""

import os
import pty
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import pytest

import rayreduce as rr
from rayreduce import session
from rayreduce.formats.streams import create_file
from rayreduce.fs.stores import store_of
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
    """Every file under a folder, hidden ones too, but for the record, which names the job."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "_files")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@contextmanager
def local_ray(slots):
    """A local Ray of its own, in place of the one that tests share."""
    session.disconnect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYREDUCE_SLOTS", str(slots))
        session.connect()
    yield
    session.disconnect()


def is_cleaned_up(output):
    """Whether a run that did not succeed has left nothing but the work that it had finished."""
    if not output.exists():
        return True
    if os.listdir(output) != ["_temporary"]:
        return False
    (area,) = (output / "_temporary").iterdir()
    notes = b"".join(path.read_bytes() for path in area.glob("[rs]*") if path.is_file())
    drafts = [path.name.encode() for path in area.iterdir() if path.is_dir()]
    return not (area / "claim").exists() and bool(drafts) and all(d in notes for d in drafts)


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


def put(location, content):
    """Save a file in any store."""
    with create_file(location) as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return location


def names(folder):
    """Of every file under a folder of any store."""
    return sorted(store_of(folder).files(folder))


def values(source, format=None, **settings):
    """What the mapper of a job receives."""
    job = rr.Job(
        lambda _, value: [(None, value)],
        input_format=format,
        output_format=rr.RecordOutput(),
        reducers=0,
        max_attempts=1,
        **settings,
    )
    with tempfile.TemporaryDirectory() as folder:
        return [value for _, value in job.run(source, f"{folder}/out", runner="inline").records()]
