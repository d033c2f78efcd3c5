import json
import os
import shutil
import signal
import stat
import time
from dataclasses import replace
from pathlib import Path

import pytest
from clusters import in_tracker, wait_until
from gates import Gate
from helpers import contents, total, words, write
from tallies import MAPS, assert_right, tally, write_numbers

import rayreduce as rr
from rayreduce.history import archive, writer
from rayreduce.history.archive import Archive
from rayreduce.history.entries import Summary
from rayreduce.history.secrets import Redactor


@pytest.fixture
def run(tmp_path):
    numbers = write_numbers(tmp_path / "numbers")

    def run(job, runner="inline", **options):
        return job.run(numbers, tmp_path / "out", overwrite=True, runner=runner, **options)

    return run


def test_the_history_has_what_the_job_knew(tmp_path, runner):
    def flaky(task):
        print(f"map {task.partition} try {task.attempt}")
        assert task.partition != 1 or task.attempt, "not yet"

    numbers = write_numbers(tmp_path / "numbers")
    handle = tally(flaky, name="sums").submit(numbers, tmp_path / "out", runner=runner)
    result = handle.result()
    history = Archive.here().history(handle.id)
    assert history.status == result.status
    assert history.attempts == handle.attempts()
    assert history.logs == handle.logs()
    assert len(history.logs) == MAPS + 1
    assert history.status.settings[0].shown["mapper"] == "Mapper"
    (failed,) = (a for a in history.attempts if a.ending.is_failure)
    assert "not yet" in failed.message
    assert all(a.peak_memory and a.node for a in history.attempts)
    assert "reducer" in history.attempts[-2].seconds
    assert rr.Client().job(handle.id).result().counters == result.counters


def test_apply_and_a_size_of_zero_leave_nothing(home, run, runner, monkeypatch):
    assert rr.Job(words, total).apply([(0, "a a")]) == [("a", 2)]
    monkeypatch.setenv("RAYREDUCE_HISTORY_SIZE", "0")
    result = run(tally(), runner)
    assert not (home / "history").exists()
    if runner == "ray":  # the JobTracker still knows it
        assert rr.Client().history(result.id).status == result.status


def test_a_job_runs_though_its_history_cannot_be_written(home, run):
    write(home / "history", "a file in the folder's place")
    assert_right(run(tally()))


def test_a_full_disk_does_not_make_a_success_a_failure(home, run):
    done = replace(run(tally()).status, id="full")
    history = writer.Writer(Archive.here(), done.id, Redactor())
    history.open()
    history.save(Summary(replace(done, state="running"), 0), [])
    (home / "history/full.new").symlink_to("/dev/full")
    history.save(Summary(done, 0), [])
    assert rr.Client().status(done.id).state == "succeeded"


def test_the_engines_counters_keep_their_names(run, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "records")
    result = run(tally())
    assert rr.Client().status(result.id).counters["task"] == result.counters["task"]


def test_no_secret_is_stored(home, run, runner, monkeypatch):
    monkeypatch.setenv("SHOP_API_TOKEN", "tok-0123456789")

    def leaky(task):
        token = os.environ["SHOP_API_TOKEN"]
        print("the token is", token[:5], end="")
        print(token[5:])
        rr.counter("seen", token).add()
        task.set_status(token)
        if task.partition == MAPS - 1:
            raise OSError(f"postgresql://ann:hunter{2}@db/shop refused {token}")

    with pytest.raises(rr.JobFailed, match="postgresql://db/shop refused"):
        run(tally(leaky, max_attempts=1, name="https://h/?token=hunter2"), runner)
    stored = b"".join(contents(home / "history").values())
    assert b"the token is ***" in stored
    assert b"postgresql://db/shop refused ***" in stored
    assert b"hunter2" not in stored
    assert b"0123456789" not in stored
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (home / "history").iterdir()}
    assert modes == {0o600}


def test_a_commands_log_is_kept_without_the_secrets_of_its_environment(run, runner):
    script = rr.Command('echo "got $API_TOKEN" >&2; cat', env={"API_TOKEN": "tok-0123456789"})
    logs = rr.Client().logs(run(rr.Job(script), runner).id)
    assert set("".join(logs.values()).splitlines()) == {"got ***"}


def test_odd_counters_and_text_survive(run):
    def odd(_):
        rr.counter("odd", "huge").add(2**80)
        rr.counter("odd", "infinite").add(float("inf"))
        rr.counter("odd", "\udcff").add()

    counters = rr.Client().status(run(tally(odd)).id).counters
    assert counters["odd"] == {"huge": MAPS * 2**80, "infinite": float("inf"), "\\udcff": MAPS}


def test_a_flood_keeps_its_first_words_and_each_attempts_last(run, monkeypatch):
    monkeypatch.setattr(writer, "WHOLE_LOG", 20_000)

    def flood(task):
        print("first", *(f"line {n}" for n in range(5000)), f"last of {task.partition}", sep="\n")

    logs = list(rr.Client().logs(run(tally(flood)).id).values())
    assert logs[0].startswith("first\nline 0\n")
    assert all(writer.GAP in log and log.endswith(f"last of {n}\n") for n, log in enumerate(logs))
    assert sum(map(len, logs)) < 20_000 + MAPS * (writer.LOG_TAIL + 100)


def test_the_oldest_finished_jobs_go_when_the_limit_is_reached(home, tmp_path, run, monkeypatch):
    monkeypatch.setenv("RAYREDUCE_HISTORY_SIZE", "20kB")
    gate = Gate(tmp_path / "gate")
    held = tally(lambda _: gate.wait()).submit(
        tmp_path / "numbers", tmp_path / "o", runner="inline"
    )
    try:
        ids = [run(tally()).id for _ in range(8)]
        kept = {summary.status.id for summary in Archive.here().summaries()}
        assert {held.id, ids[-1], ids[-2]} <= kept
        assert ids[0] not in kept
        monkeypatch.setattr(archive, "MAX_JOBS", 2)
        assert Archive.here().prune() < 20_000
        assert len(Archive.here().summaries()) == 2
    finally:
        gate.open()
    assert_right(held.result())


def test_a_restarted_tracker_adds_to_the_same_history(tmp_path):
    gate, numbers = Gate(tmp_path / "gate"), write_numbers(tmp_path / "numbers")
    handle = tally(lambda _: gate.wait()).submit(numbers, tmp_path / "out", runner="ray")
    try:
        wait_until(lambda: any(a.id.kind == "map" for a in rr.Client().attempts(handle.id)))
        os.kill(in_tracker(lambda _: os.getpid()), signal.SIGKILL)
    finally:
        gate.open()
    assert_right(handle.result())
    history = Archive.here().history(handle.id)
    assert history.status.state == "succeeded"
    assert [a.ending for a in history.attempts if a.id.kind == "plan"] == ["succeeded"]
    assert "interrupted" in {a.ending for a in history.attempts}


def test_the_profile_finds_the_slow_line(run, runner):
    def slow(_):
        time.sleep(0.1)  # the slow line

    assert run(tally(), runner).profile == ()
    result = run(tally(slow), runner, profile=True)
    hottest = result.profile[0]
    assert hottest.function.endswith("slow")
    assert (hottest.file, hottest.source) == (
        "test_recording.py",
        "time.sleep(0.1)  # the slow line",
    )
    assert rr.Client().status(result.id).profile == result.profile


@pytest.fixture
def version_1(home):
    shutil.copytree(Path(__file__).with_name("version-1"), home / "history")
    (summary,) = (home / "history").glob("*.json")
    return summary


def test_version_1_can_be_read(version_1):
    history = rr.Client().history(version_1.stem)
    assert (history.status.name, history.status.state) == ("word count", "succeeded")
    assert history.status.stages[0].heavy_keys[0] == ("'be'", 2, 0)
    assert [(str(a.id), a.ending) for a in history.attempts[1:3]] == [
        ("s0-map-00000-0", "error"),
        ("s0-map-00000-1", "succeeded"),
    ]
    assert list(history.logs.values()) == ["attempt 0\n", "attempt 1\n"]


def test_a_torn_last_event_is_left_out(version_1):
    events = version_1.with_suffix(".events")
    events.write_bytes(events.read_bytes()[:-5])
    assert len(rr.Client().logs(version_1.stem)) == 2


def test_damaged_events_are_a_clear_error(version_1):
    version_1.with_suffix(".events").write_bytes(b"\x92\xa8attempts\x91\x91\x01")
    with pytest.raises(rr.RayReduceError, match="damaged"):
        rr.Client().history(version_1.stem)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"version": 2}), "newer rayreduce"),
        ("", "damaged"),
        ('{"version": 1}', "damaged"),
    ],
)
def test_a_job_that_cannot_be_read_says_why_and_hides_no_other(version_1, text, cause):
    version_1.with_stem("other").write_text(text)
    assert [summary.status.id for summary in Archive.here().summaries()] == [version_1.stem]
    with pytest.raises(rr.RayReduceError, match=cause):
        rr.Client().status("other")


def test_an_id_is_not_a_path(version_1):
    with pytest.raises(rr.RayReduceError, match="There is no job"):
        rr.Client().status(f"../history/{version_1.stem}")
