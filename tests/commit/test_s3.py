"""What is particular to S3: open uploads, Amazon's limits, and requests that come late."""

import threading
from collections import Counter

import pytest
from gates import Gate
from helpers import names, total, values, words, write
from servers import AmazonRules, S3Server

import rayreduce as rr
from rayreduce.commit import lock
from rayreduce.fs.stores import store_of, uploads
from rayreduce.sizes import GiB, MiB

pytestmark = pytest.mark.long

LINE = "v" * 999


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "text", "a b a\n")


@pytest.fixture(params=["s3", pytest.param("ceph", marks=pytest.mark.system)])
def server(request):
    return request.getfixturevalue(request.param)


def lines(count, **settings):
    return rr.Job(lambda *_: ((None, LINE) for _ in range(count)), reducers=0, **settings)


def verbs(s3):
    return Counter(verb for verb, _ in s3.rules.requests)


def test_a_large_part_goes_straight_to_its_name(s3, source):
    for _ in range(2):
        result = lines(20_000).run(source, f"{s3.root}/out", True, "inline")
    assert verbs(s3)["COPY"] == verbs(s3)["COPY PART"] == 0
    assert s3.rules.requests.count(("PUT PART", "out/part-00000")) == 2 * 3
    assert len(list(result.records())) == 20_000
    assert s3.keys() == ["out/.rayreduce/_files", "out/_SUCCESS", "out/part-00000"]
    assert s3.open_uploads() == []


def test_a_large_part_that_may_be_read_back_is_copied_by_its_task(server, source):
    result = lines(10_000, output_format=rr.CsvOutput()).run(source, f"{server.root}/out")
    assert len(result.to_arrow()) == 10_000
    assert len(server.keys()) == 3 and server.open_uploads() == []


def test_or_is_sent_again_to_a_server_that_cannot_copy(s3, source):
    s3.rules.before = lambda verb, _: 501 if verb == "COPY PART" else None
    result = lines(10_000, output_format=rr.CsvOutput()).run(
        source, f"{s3.root}/o", runner="inline"
    )
    assert len(result.to_arrow()) == 10_000
    assert len(s3.keys()) == 3 and s3.open_uploads() == []


def test_credentials_that_could_not_be_found_are_looked_for_again(s3, monkeypatch):
    s3.put("a", b"a")
    with monkeypatch.context() as outage:
        outage.setattr("botocore.session.Session.get_credentials", lambda _: None)
        store = store_of(s3.root)
    with pytest.raises(PermissionError):
        store.ask("get_object", Key="a")
    store._connected -= 60
    assert store.ask("get_object", Key="a")["Body"].read() == b"a"


def test_with_a_schema_no_part_is_read(s3, source):
    format = rr.ParquetOutput(schema={"word": str, "n": int})
    rr.Job(words, total, reducers=4, output_format=format).run(
        source, f"{s3.root}/o", runner="inline"
    )
    assert not [key for verb, key in s3.rules.requests if verb == "GET" and "part-" in key]
    assert verbs(s3)["COPY"] == verbs(s3)["COPY PART"] == 0


@pytest.mark.long
def test_a_side_file_from_another_client_may_be_of_any_size(server, source, monkeypatch):
    monkeypatch.setattr(uploads, "_COPIED_PART", 5 * MiB)
    host, data = server.host, bytes(range(256)) * 50_000

    def mapper(*_):
        client = S3Server(host)
        client.bucket, folder = rr.context().output_folder.removeprefix("s3://").split("/", 1)
        for name, content in (("large", data), ("empty", b"")):
            client.put(f"{folder}/{name}", content)

    assert len(data) > AmazonRules.COPY_LIMIT
    rr.Job(mapper, reducers=0).run(source, f"{server.root}/out", runner="inline")
    assert values(f"{server.root}/out/{{empty,large}}", rr.WholeFileInput()) == [b"", data]
    assert len(server.keys()) == 5 and server.open_uploads() == []


def test_an_upload_has_room_for_the_largest_object():
    sizes = [uploads.part_size(number) for number in range(1, 10_001)]
    assert min(sizes) >= 5 * MiB and max(sizes) <= 5 * GiB and sum(sizes) > 5 * 1024 * GiB


def test_rights_to_one_prefix_are_enough(s3, monkeypatch):
    s3.put("team/alice/in/text", b"a b a\n")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "alice")
    job = rr.Pipeline(rr.Job(words, total), rr.Job(output_format=rr.ParquetOutput()))
    for source in ("team/alice/in", "team/alice/in/t*", "team/alice/in/text"):
        result = job.run(f"{s3.root}/{source}", f"{s3.root}/team/alice/out", True, "inline")
        assert len(result.to_arrow()) == 2
    with pytest.raises(rr.RayReduceError, match="Cannot write the output"):
        job.run(f"{s3.root}/team/alice/in", f"{s3.root}/team/bob/out", runner="inline")


@pytest.mark.parametrize("verb", ["BEGIN", "COMPLETE", "ABORT", "LIST PARTS"])
def test_a_server_that_lacks_a_call_is_refused_before_any_task(s3, source, tmp_path, verb):
    s3.rules.before = lambda asked, _: 501 if asked == verb else None
    with pytest.raises(rr.RayReduceError, match="Cannot write the output"):
        rr.Job(lambda *_: write(tmp_path / "ran", "")).run(source, f"{s3.root}/o", runner="inline")
    assert not (tmp_path / "ran").exists()


@pytest.mark.long
def test_a_writer_waits_for_a_slow_link(s3, source, tmp_path):
    """While no part gets through, the mapper can be only so far ahead."""
    stuck, link, made = threading.Semaphore(0), threading.Event(), tmp_path / "made"

    def hold(verb, key):
        if (verb, key) == ("PUT PART", "out/part-00000"):
            stuck.release()
            link.wait()

    def mapper(*_):
        for number in range(60_000):
            if number % 1000 == 0:
                made.write_text(str(number))
            yield None, LINE

    s3.rules.before = hold
    handle = rr.Job(mapper, reducers=0).submit(source, f"{s3.root}/out", runner="inline")
    try:
        assert all(stuck.acquire(timeout=60) for _ in range(3))
        assert not stuck.acquire(timeout=1)
        assert int(made.read_text()) * len(LINE) < 5 * uploads.FIRST_PART
    finally:
        link.set()
    assert handle.result().counters["task"]["map_output_records"] == 60_000


def test_a_cancel_leaves_no_upload(server, source, tmp_path, runner):
    gate = Gate(tmp_path / "gate")

    def mapper(*_):
        yield from ((None, LINE) for _ in range(12_000))
        gate.wait()

    handle = rr.Job(mapper, reducers=0).submit(source, f"{server.root}/out", runner=runner)
    gate.arrivals()
    assert len(server.open_uploads()) == 1
    handle.cancel()
    assert handle.status().state == "cancelled"
    assert server.open_uploads() == server.keys() == []
    gate.open()


def test_a_failed_attempts_upload_is_not_completed(server, source):
    def mapper(*_):
        yield from ((None, LINE) for _ in range(10_000 if rr.context().attempt == 0 else 1))
        assert rr.context().attempt

    result = rr.Job(mapper, reducers=0).run(source, f"{server.root}/out", runner="inline")
    assert len(list(result.records())) == 1 and server.open_uploads() == []


@pytest.mark.long
@pytest.mark.parametrize(
    "late",
    [
        ("DELETE", "out/_SUCCESS"),
        ("DELETE", "out/part-00002"),
        ("COMPLETE", "out/.rayreduce/_files"),
        ("COMPLETE", "out/part-00001"),
        ("COMPLETE", "out/_SUCCESS"),
    ],
    ids=" ".join,
)
def test_a_request_that_arrives_after_a_whole_later_run_does_no_harm(s3, source, monkeypatch, late):
    def job(label, reducers):
        pairs = [(number, label) for number in range(6)]
        return rr.Job(lambda *_: pairs, reducers=reducers, partitioner=lambda key, n: key % n)

    held, released = threading.Event(), threading.Event()

    def hold(*request):
        if request == late and not held.is_set():
            held.set()
            released.wait()

    monkeypatch.setattr(lock, "_REMOTE_PATIENCE", 0.2)
    job("old", 3).run(source, output := f"{s3.root}/out", runner="inline")
    s3.rules.before = hold
    slow = job("slow", 2).submit(source, output, True, "inline")
    try:
        assert held.wait(60)
        latest = job("latest", 3).run(source, output, True, "inline")
    finally:
        released.set()
    slow._job.outcome.result()
    assert [label for _, label in latest.records()] == ["latest"] * 6
    assert len(names(output)) == 5 and s3.open_uploads() == []
