"""Async roles and `concurrency`. Barriers and events, never the clock, show what runs at once."""

import asyncio
import decimal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial

import pyarrow as pa
import pytest
from helpers import total, write_lines

import rayreduce as rr
from rayreduce.tasks.concurrency.window import Window

pytestmark = pytest.mark.timeout(120)

OURS = ("call-", "event-loop")  # threads
KINDS = ["threads", "coroutine", "async generator"]
kinds = pytest.mark.parametrize("kind", KINDS)


def role(kind, body):
    """A role that runs `body`, a generator of pairs and of seconds to wait."""

    def plain(*arguments):
        for item in body(*arguments):
            time.sleep(item) if isinstance(item, float) else (yield item)

    async def generator(*arguments):
        for item in body(*arguments):
            await asyncio.sleep(item) if isinstance(item, float) else (yield item)

    async def coroutine(*arguments):
        return [item async for item in generator(*arguments)]

    return dict(zip(KINDS, [plain, coroutine, generator], strict=True))[kind]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        yield 0.002


@pytest.fixture
def run(tmp_path):
    def run(lines, *roles, runner="inline", submit=False, **settings):
        source = lines if isinstance(lines, list) else write_lines(tmp_path / "in", lines)
        defaults = {"max_attempts": 1, "reducers": 0 if len(roles) == 1 else None}
        job = rr.Job(*roles, output_format=rr.RecordOutput(), **defaults | settings)
        return (job.submit if submit else job.run)(source, tmp_path / "out", True, runner)

    yield run
    (tmp_path / "free").touch()
    for _ in until(lambda: not [t for t in threading.enumerate() if t.name.startswith(OURS)]):
        time.sleep(0.002)


def in_flight(width, count):
    """A body whose calls end, the last first, only when `width` have begun. It counts any more."""
    running, begun = set(), []

    def body(key, value):
        begun.append(key)
        running.add(key)
        rr.counter("calls", "too many").add(len(running) > width)
        yield from until(lambda: len(begun) >= width)
        yield 0.0002 * (count - len(begun))
        running.remove(key)
        yield key, value if isinstance(value, str) else list(value)

    return body


@kinds
def test_that_many_calls_are_in_flight_and_output_keeps_its_order(run, kind):
    result = run(range(40), role(kind, in_flight(7, 40)), concurrency=7)
    assert [value for _, value in result.records()] == list(map(str, range(40)))
    assert result.counters["calls"] == {"too many": 0}


@kinds
def test_a_reducer_too(run, kind):
    reducer = role(kind, in_flight(5, 10))
    result = run(range(30), lambda _, line: [(int(line) % 10, int(line))], reducer, concurrency=5)
    assert list(result.records()) == [(key, [key, key + 10, key + 20]) for key in range(10)]
    assert result.counters["calls"] == {"too many": 0}


def test_async_alone_has_32_in_flight_even_in_a_running_loop(run):
    async def notebook():
        return run(range(100), role("coroutine", in_flight(32, 100)), runner="auto")

    assert asyncio.run(notebook()).counters["calls"] == {"too many": 0}


@pytest.mark.parametrize("of_the_input", [False, True])
def test_a_plain_role_beside_an_async_one_gets_no_threads(run, files, of_the_input):
    def reducer(key, _):
        yield key, threading.current_thread().name

    mapper = role("coroutine", lambda *pair: [pair])
    source, mapper = ([rr.Input(files, mapper=mapper)], None) if of_the_input else (files, mapper)
    result = run(source, mapper, reducer, concurrency=9)
    assert {name for _, name in result.records()} == {"MainThread"}


@kinds
def test_a_slow_call_does_not_idle_the_rest(run, kind):
    done = []

    def body(offset, line):
        if offset == 0:
            yield from until(lambda: len(done) == 999)
        done.append(line)
        yield line, 1

    assert next(run(range(1000), role(kind, body), concurrency=2).records()) == ("0", 1)


@kinds
def test_quick_calls_do_not_pile_up_ahead_of_their_output(run, kind, monkeypatch):
    """Each call has finished by the time that the next is read, so none is slow."""
    add, take, ahead = Window.add, Window.take, [0]

    def add_and_wait(window, entry, **options):
        add(window, entry, **options)
        ahead.append(ahead[-1] + 1)
        for _ in until(lambda: entry.call.is_done):
            time.sleep(0)

    def counted_take(window, *arguments):
        ahead.append(ahead[-1] - 1)
        return take(window, *arguments)

    monkeypatch.setattr(Window, "add", add_and_wait)
    monkeypatch.setattr(Window, "take", counted_take)
    run(range(600), role(kind, lambda *pair: [pair]), concurrency=2)
    assert max(ahead) < 300


@pytest.mark.parametrize(
    ("kind", "records", "pairs"),
    [("coroutine", 300, 1), ("threads", 300, 1), ("threads", 3, 100), ("async generator", 3, 100)],
)
def test_what_waits_behind_a_slow_call_is_bounded(run, kind, records, pairs):
    made = []

    def body(offset, line):
        if offset == 0:
            yield from until(lambda: len(made) >= 20)
            yield 0.1
            rr.counter("pairs", "held").add(len(made))
        for number in range(pairs):
            made.append(1)
            yield (int(line), number), "x" * 50_000

    result = run(range(records), role(kind, body), concurrency=3, task_memory="8MiB")
    assert result.counters["pairs"]["held"] < 26  # an eighth of the memory is 21 of them
    keys = [key for key, _ in result.records()]
    assert keys == [(record, number) for record in range(records) for number in range(pairs)]


@kinds
def test_a_group_too_large_to_hold_streams(run, kind):
    def body(key, values):
        next(values)
        rr.counter("read", "at first").add(rr.context().counters()["task"]["reduce_input_records"])
        yield key, 1 + sum(1 for _ in values) if key != 2 else None

    def mapper(_, line):
        yield from [(int(line), "x" * 20_000)] * (1 if line in "04" else 40)

    result = run(range(5), mapper, role(kind, body), concurrency=3, task_memory="2MiB", reducers=1)
    assert list(result.records()) == [(0, 1), (1, 40), (2, None), (3, 40), (4, 1)]
    assert result.counters["task"]["reduce_input_groups"] == 5
    assert result.counters["read"]["at first"] < 330  # each read whole would give over 360


@kinds
def test_a_value_is_taken_as_it_was_when_yielded(run, kind):
    def body(_, line):
        value = [line]
        yield line, value
        if kind != "coroutine":
            value.clear()

    assert list(run("ab", role(kind, body), concurrency=2).records()) == [
        ("a", ["a"]),
        ("b", ["b"]),
    ]


class Client:
    async def setup(self):
        self.loop, self.calls = asyncio.get_running_loop(), rr.counter("client", "calls")
        self.token = ContextVar("token")
        self.token.set("from setup")

    async def __call__(self, _, line):
        assert asyncio.get_running_loop() is self.loop
        self.calls.add(1)
        yield self.token.get(), 1

    async def cleanup(self):
        yield "same loop", int(asyncio.get_running_loop() is self.loop)


class PlainHooks(Client):
    def setup(self):
        self.loop, self.calls = asyncio.get_running_loop(), rr.counter("client", "calls")
        self.token = ContextVar("token", default="from setup")

    def cleanup(self):
        return [("same loop", int(asyncio.get_running_loop() is self.loop))]


class PlainCall(Client):
    def __call__(self, _, line):
        self.calls.add(1)
        yield self.token.get(), 1


@pytest.mark.parametrize("client", [Client, PlainHooks, PlainCall])
def test_hooks_share_the_calls_loop(run, client):
    result = run(range(50), client(), total)
    assert dict(result.records()) == {"from setup": 50, "same loop": 1}
    assert result.counters["client"] == {"calls": 50}


def test_a_partial_can_be_async_and_a_lambda_cannot(run):
    async def tagged(tag, _, line):
        return [(tag, line)]

    assert list(run("a", partial(tagged, "t")).records()) == [("t", "a")]
    with pytest.raises(rr.JobFailed, match="Make the mapper itself `async def`"):
        run("a", lambda *record: tagged("t", *record))


@kinds
def test_calls_see_the_tasks_context_variables(run, kind):
    with decimal.localcontext(prec=3):
        mapper = role(kind, lambda *_: [(0, str(decimal.Decimal(1) / 3))])
        assert list(run("a", mapper, concurrency=2).records()) == [(0, "0.333")]


def test_counters_are_exact_under_threads_and_add_floats_in_input_order(run):
    def mapper(_, line):
        for _ in range(100):
            rr.counter("mine", "int").add(1)
        time.sleep(int(line) % 3 / 1000)
        rr.counter("mine", "float").add(1.1 ** (int(line) * 7 % 200))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threaded = run(range(100), mapper, concurrency=8).counters["mine"]
    finally:
        sys.setswitchinterval(interval)
    assert threaded == run(range(100), mapper).counters["mine"]
    assert threaded["int"] == 10_000


def numbers(_, line):
    rr.counter("mine", "seen").add(1)
    yield "file", rr.context().input_file
    yield 0.001
    yield int(line), rr.context().input_file


@pytest.fixture
def files(tmp_path):
    return [write_lines(tmp_path / "a", ["1", "x", "2"]), write_lines(tmp_path / "b", ["3", "y"])]


@kinds
def test_bad_records_counters_and_input_file_are_as_without(run, files, kind):
    def outcome(result):
        return list(result.records()), result.bad_records, result.counters

    expected = outcome(run(files, role("threads", numbers), max_bad_records=2))
    assert outcome(run(files, role(kind, numbers), max_bad_records=2, concurrency=5)) == expected
    assert (2, str(files[0])) in expected[0]


@kinds
def test_the_error_names_the_first_record_that_failed(run, files, kind):
    with pytest.raises(rr.JobFailed) as raised:
        run(files, role(kind, numbers), concurrency=5)
    assert f"The mapper was on {files[0]}, offset 2, the record 'x'" in str(raised.value)
    frames = [line for line in str(raised.value).splitlines() if line.lstrip().startswith("File ")]
    assert frames
    assert all("test_concurrency.py" in frame for frame in frames)


async def exits_in_a_child_task(*_):
    async def child():
        sys.exit(3)

    await asyncio.create_task(child())


async def awaits_the_cancelled(*_):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def returns_one_pair(key, _):
    return key, (4, 5)


@pytest.mark.parametrize(
    ("reducer", "words"),
    [
        (exits_in_a_child_task, "SystemExit"),
        (awaits_the_cancelled, "CancelledError"),
        (returns_one_pair, "must yield"),
    ],
)
def test_odd_failures_name_their_key(run, reducer, words):
    with pytest.raises(rr.JobFailed, match=rf"(?s){words}.*reducer was on the key \(1, 2\)"):
        run("a", lambda *_: [((1, 2), 3)], reducer)


@kinds
def test_a_failure_starts_no_more_calls_and_the_retry_counts_once(run, kind, tmp_path):
    def body(offset, line):
        rr.counter("mine", "calls").add(1)
        if rr.context().attempt == 0:
            (tmp_path / f"began-{line}").touch()
            yield 0.05 if offset == 0 else 1 / 0
        yield line, 1

    result = run(range(50), role(kind, body), concurrency=2, max_attempts=2)
    assert result.counters["mine"]["calls"] == len(list(result.records())) == 50
    assert len(list(tmp_path.glob("began-*"))) == 2


def hangs_once(folder):
    def body(_, line):
        if rr.context().attempt == 0:
            while line == "1" and not (folder / "free").exists():
                yield 0.01
            rr.context().set_status("the others are busy")
            yield 0.01
        yield line, 1

    return body


@kinds
def test_one_hung_call_times_out_and_is_no_bad_record(run, kind, tmp_path):
    mapper = role(kind, hangs_once(tmp_path))
    with pytest.raises(rr.JobFailed, match=r"(?s)timed out.*offset 2, the record '1'"):
        run(range(100_000), mapper, concurrency=2, task_timeout=0.4, max_bad_records=1)


@pytest.mark.long
@kinds
def test_a_slow_call_that_shows_life_does_not_time_out(run, kind):
    def body(key, values):
        for _ in range(10):
            rr.context().set_status() if key == "status" else next(values)
            yield 0.15
        yield key, 1

    def mapper(_, line):
        return [(line, 1)] * 10

    for key in ("status", "reading"):
        result = run((key,), mapper, role(kind, body), concurrency=2, task_timeout=1)
        assert list(result.records()) == [(key, 1)]


def test_cancelling_cancels_the_calls(run, tmp_path):
    async def mapper(_, line):
        try:
            (tmp_path / f"began-{line}").touch()
            await asyncio.Event().wait()
        finally:
            (tmp_path / f"ended-{line}").touch()

    handle = run(range(9), mapper, concurrency=3, submit=True)
    for _ in until(lambda: len(list(tmp_path.glob("began-*"))) == 3):
        time.sleep(0.002)
    handle.cancel()
    assert handle.status().state == "cancelled"
    for _ in until(lambda: len(list(tmp_path.glob("ended-*"))) == 3):
        time.sleep(0.002)
    assert len(list(tmp_path.glob("began-*"))) == 3


def test_a_failure_further_on_stops_the_calls(run):
    mapper = role("threads", lambda _, line: [0.001, (line, 1)])
    with pytest.raises(rr.JobFailed, match="out of range"):
        run(range(9999), mapper, None, partitioner=lambda *_: -1, task_memory=1000, concurrency=2)


@kinds
def test_batches_in_flight_lose_only_their_bad_rows_and_counts(run, kind):
    begun = []

    def body(rows):
        begun.append(1)
        rr.counter("mine", "rows").add(len(rows))
        yield from until(lambda: len(begun) >= 4)
        yield pa.table({"key": rows["value"].cast(pa.int64()), "value": rows["key"]})

    lines = ("x" if number % 17 == 3 else number for number in range(100))
    result = run(lines, rr.batch(size=10)(role(kind, body)), concurrency=4, max_bad_records=6)
    assert [key for key, _ in result.records()] == [n for n in range(100) if n % 17 != 3]
    assert result.counters["mine"]["rows"] == 94


def test_an_async_batch_reducer(run):
    @rr.batch(format="pandas")
    async def reducer(frame):
        await asyncio.sleep(0)
        return frame.groupby("key").sum()

    result = run(range(9), lambda _, line: [(int(line) % 2, int(line))], reducer)
    assert list(result.records()) == [(0, 20), (1, 16)]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["threads", "coroutine"])
def test_on_ray_a_hung_call_times_out_and_the_retry_succeeds(run, kind, tmp_path):
    settings = {"concurrency": 8, "task_timeout": 2, "max_attempts": 2}
    mapper = role(kind, hangs_once(tmp_path))
    handle = run(range(500), mapper, runner="ray", submit=True, **settings)
    assert [key for key, _ in handle.result().records()] == list(map(str, range(500)))
    endings = [attempt.ending for attempt in handle.attempts() if attempt.id.kind == "map"]
    assert endings == ["timed out", "succeeded"]


@pytest.mark.long
def test_on_ray_in_a_pipeline(tmp_path):
    first = rr.Job(Client(), role("async generator", total), split_size=100)
    job = rr.Pipeline(first, rr.Job(role("threads", lambda *pair: [pair]), concurrency=4))
    result = job.run(write_lines(tmp_path / "in", range(50)), tmp_path / "out", runner="ray")
    assert dict(result.records()) == {"from setup": "50", "same loop": "2"}


@pytest.mark.parametrize("has_own_pool", [False, True])
def test_work_in_an_executor_belongs_to_its_call(run, files, has_own_pool):
    async def mapper(_, line):
        await asyncio.sleep(0.02)  # for the reader to move on
        with ThreadPoolExecutor(1) as pool:
            work = asyncio.get_running_loop().run_in_executor(
                pool if has_own_pool else None, lambda: rr.context().input_file
            )
            yield line, await work

    got = [file for _, file in run(files, mapper).records()]
    assert got == [str(files[0])] * 3 + [str(files[1])] * 2


def test_work_in_a_calls_own_thread_pool_belongs_to_that_call(tmp_path):
    sources = [write_lines(tmp_path / "a", [1, "bad"]), write_lines(tmp_path / "b", [3])]
    all_read = rr.broadcast(load=lambda: threading.Barrier(3))

    def fetch(line):
        all_read.value.wait(60)
        rr.output("log").write(line, rr.context().input_file[-1])
        return int(line)

    def mapper(_, line):
        with ThreadPoolExecutor(1) as pool:
            yield "n", pool.submit(fetch, line).result()

    job = rr.Job(mapper, concurrency=3, max_bad_records=1, outputs={"log": rr.RecordOutput()})
    result = job.run(sources, runner="inline")
    assert list(result.outputs["log"].records()) == [("1", "a"), ("3", "b")]


def test_a_pools_thread_keeps_what_its_initializer_set():
    def precise():
        decimal.getcontext().prec = 50

    def mapper(key, _):
        with ThreadPoolExecutor(1, initializer=precise) as pool:
            yield key, pool.submit(lambda: decimal.getcontext().prec).result()

    assert rr.Job(mapper, concurrency=2).apply([(0, 0)]) == [(0, 50)]
