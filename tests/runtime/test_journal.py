import shutil
from dataclasses import replace
from pathlib import Path

import msgpack
import pytest

from rayreduce.errors import RayReduceError
from rayreduce.runtime.environment import DriverEnvironment
from rayreduce.runtime.jobtracker.journal import Fenced, Journal, Unfinished
from rayreduce.runtime.request import JobRequest
from rayreduce.runtime.sharing import SampleFile, SharedPaths
from rayreduce.scheduler.status import Checkpoint, JobStatus, StageStatus
from rayreduce.spec.work import StageSettings, Submission

REQUEST = JobRequest(
    Submission("b", "caf\udce9", ("/in",), "/out", (StageSettings("one"),), b"\0", {"pip": ["x"]}),
    driver="01000000",
    environment=DriverEnvironment("/here", {"SET": "1", "UNSET": None}, ("/lib",)),
    paths=SharedPaths((SampleFile("/in", "/in/a", 1, 2),), None),
)
STAGE = StageStatus("one", "commit", counters={"big": {"int": -(2**70), "float": 0.5}})
BEGUN = Checkpoint("b", 1.0)
COMMITTING = Checkpoint("b", 1.0, (STAGE,), committing=("part",))
FINISHED = JobStatus("a", "done", "succeeded", None, ("/in",), "/out", 0.0, 1.0, {}, (STAGE,))


def write(root):
    journal = Journal(root)
    journal.finish(FINISHED)
    journal.begin(REQUEST)
    journal.save(BEGUN)
    journal.save(COMMITTING)
    return journal


def read(root):
    return sorted(Journal(root).read(), key=lambda entry: isinstance(entry, Unfinished))


def test_each_restart_finds_the_last_checkpoint(tmp_path):
    write(tmp_path)
    for restarts in (1, 2):
        assert read(tmp_path) == [FINISHED, Unfinished(REQUEST, COMMITTING, restarts)]


def test_version_1_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("journal-v1"), tmp_path / "earlier")
    assert read(tmp_path) == [FINISHED, Unfinished(REQUEST, COMMITTING, 1)]


def test_a_newer_version_is_refused(tmp_path):
    write(tmp_path)
    next(tmp_path.glob("*/a.done")).write_bytes(msgpack.packb({"version": 3}))
    with pytest.raises(RayReduceError, match="newer rayreduce"):
        read(tmp_path)


def test_a_write_cut_at_any_byte_leaves_an_earlier_state(tmp_path):
    write(tmp_path)
    whole, found = next(tmp_path.glob("*/b.job")).read_bytes(), []
    for cut in range(0, len(whole), 7):
        (next(tmp_path.iterdir()) / "b.job").write_bytes(whole[:cut])
        found.append([entry.checkpoint for entry in read(tmp_path)[1:]])
    assert found == sorted(found, key=len) and found[0] == [] and found[-1] == [BEGUN]
    journal = Journal(tmp_path)
    journal.save(COMMITTING)
    assert read(tmp_path)[1].checkpoint == COMMITTING


def test_a_finished_job_is_not_taken_up_again(tmp_path):
    journal = write(tmp_path)
    journal.finish(ended := replace(FINISHED, id="b"))
    journal.forget("a")
    assert read(tmp_path) == [ended]


def test_a_replaced_tracker_can_write_nothing(tmp_path):
    old = write(tmp_path)
    new = Journal(tmp_path)
    with pytest.raises(Fenced):
        old.save(BEGUN)
    with pytest.raises(Fenced):
        old.finish(replace(FINISHED, id="b"))
    assert Unfinished(REQUEST, COMMITTING, 1) in list(new.read())


def test_on_a_full_disk_the_job_goes_on_and_no_stale_checkpoint_stays(tmp_path):
    journal = write(tmp_path)
    (path := next(tmp_path.glob("*/b.job"))).unlink()
    path.symlink_to("/dev/full")
    journal.save(BEGUN)
    journal.save(COMMITTING)
    assert read(tmp_path) == [FINISHED]
