import asyncio
import gc
import importlib
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from clusters import wait_until
from helpers import write

import rayreduce as rr

VERSION = None


def values(job, source, output, runner):
    return [value for _, value in job.run(source, output, runner=runner).records()]


def over_lines(mapper, **settings):
    """A map for each line."""
    formats = {"input_format": rr.NLineInput(1), "output_format": rr.RecordOutput()}
    return rr.Job(mapper, reducers=0, **formats, **settings)


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "in").write_text("0\n1\n2\n3\n")
    return tmp_path / "in"


class Rates:
    def __init__(self, table):
        self.table = table


def test_a_value_is_as_it_was_when_broadcast_and_its_arrays_are_read_only(lines, tmp_path, runner):
    array = np.arange(400_000.0).reshape(-1, 2)
    shared = rr.broadcast(
        {"whole": array, "column": array[:, 1], "rates": Rates(pa.table({"a": [7]})), "seen": []}
    )
    array[:] = -1

    def look(_, line):
        value = shared.value
        value["seen"].append(line)
        whole, column, rates = value["whole"], value["column"], value["rates"]
        assert not (whole.flags.writeable or column.flags.writeable or whole.flags.owndata)
        assert isinstance(rates, Rates) and value is shared.value
        yield (
            None,
            (float(whole[1, 0]), float(column[1]), rates.table["a"][0].as_py(), value["seen"]),
        )

    got = values(over_lines(look), lines, tmp_path / "out", runner)
    assert got == [(2.0, 3.0, 7, [line]) for line in "0123"]
    assert shared.value["seen"] == [] and shared.value["whole"][1, 0] == 2


def test_load_runs_once_in_each_process_until_the_driver_lets_go(lines, tmp_path, runner):
    log = tmp_path / "log"
    weights = rr.broadcast([5])

    def note(what):
        with log.open("a") as file:
            print(what, os.getpid(), file=file)

    class Model:
        def __init__(self):
            self.lock, self.weight = threading.Lock(), weights.value[0]
            note("load")

        def __del__(self):
            note("free")

    def noted(what):
        return [line.split()[1] for line in log.read_text().splitlines() if what in line]

    def scorer(model):
        return over_lines(lambda _, line: [(None, (os.getpid(), model.value.weight))])

    job = scorer(rr.broadcast(load=Model))
    got = [each for n in range(3) for each in values(job, lines, tmp_path / f"{n}", runner)]
    assert {weight for _, weight in got} == {5}
    assert sorted(noted("load")) == sorted({str(pid) for pid, _ in got}) and not noted("free")

    del job
    gc.collect()
    later = values(over_lines(lambda *_: [(None, os.getpid())]), lines, tmp_path / "out", runner)
    assert {str(pid) for pid in later} & set(noted("load")) <= set(noted("free"))


def test_a_failed_load_is_retried_and_is_no_bad_record(lines, tmp_path):
    def load():
        raise ConnectionError("the hub is down")

    model = rr.broadcast(load=load)
    job = over_lines(lambda _, line: [(line, model.value)], max_bad_records=100, max_attempts=2)
    handle = job.submit(lines, tmp_path / "out", runner="inline")
    with pytest.raises(rr.JobFailed, match=r"(?s)could not be loaded.*in load.*the hub is down"):
        handle.result()
    assert [a.id.number for a in handle.attempts() if a.id.kind == "map"][:2] == [0, 1]


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: rr.broadcast(), "either a value or load"),
        (lambda: rr.broadcast(1, load=dict), "either a value or load"),
        (lambda: rr.broadcast(load=3), "must be a function"),
        (lambda: rr.broadcast(load=asyncio.sleep), "plain function"),
        (lambda: rr.broadcast(threading.Lock()), "load=function"),
        (lambda: pickle.loads(pickle.dumps(rr.broadcast(1))).value, "use its .value"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(rr.RayReduceError, match=words):
        make()


def test_none_and_functions_are_values_too():
    nothing, double = rr.broadcast(None), rr.broadcast(lambda n: 2 * n)
    job = rr.Job(lambda _, n: [(nothing.value, double.value(n))], reducers=0)
    assert job.apply([(0, 4)]) == [(None, 8)]


def test_no_task_sees_what_another_did_to_the_files(lines, tmp_path, runner):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "rates").write_text("19")

    def rearrange(_, line):
        folder = Path(rr.context().files["tables"])
        yield None, (os.listdir(folder), (folder / "rates").read_text(), folder.parents[2])
        (folder / "rates").unlink()
        (folder / "cache").write_text(line)

    def append(_, line):
        with open(rr.context().files["tables"] + "/rates", "a") as file:
            file.write(line)

    files = [tmp_path / "tables"]
    got = values(over_lines(rearrange, files=files), lines, tmp_path / "out", runner)
    assert [each[:2] for each in got] == [(["rates"], "19")] * 4
    (unpacked,) = {each[2] for each in got}
    wait_until(lambda: not unpacked.exists())
    with pytest.raises(rr.JobFailed, match="changed tables/rates"):
        over_lines(append, files=files).run(lines, tmp_path / "other", runner=runner)


def test_what_other_calls_assign_during_a_load_is_not_kept(lines, tmp_path, runner):
    class Seen:
        calls, is_loading, is_loaded = 0, False, False

    def load():
        Seen.is_loading = True
        while not Seen.calls:
            time.sleep(0.001)
        Seen.is_loaded = True

    def count(_, line):
        if line == "1":
            while not Seen.is_loading:
                time.sleep(0.001)
            Seen.calls += 1
        yield None, (model.value, Seen.calls, Seen.is_loaded)

    model = rr.broadcast(load=load)
    job = rr.Job(count, reducers=0, concurrency=2, output_format=rr.RecordOutput())
    for name in "abc":
        assert values(job, lines, tmp_path / name, runner)[1] == (None, 1, True)


def test_a_load_is_not_credited_with_what_its_caller_did():
    class Seen:
        outer = False

    def load():
        Seen.outer = True
        return inner.value

    inner, outer = rr.broadcast(load=int), rr.broadcast(load=load)
    assert rr.Job(lambda *_: [(outer.value, Seen.outer)]).apply([(0, 0)]) == [(0, True)]
    assert rr.Job(lambda *_: [(inner.value, Seen.outer)]).apply([(0, 0)]) == [(0, False)]


def test_threads_that_wait_for_a_load_share_its_failure():
    tries, waiting = [], []

    def load():
        tries.append(0)
        wait_until(lambda: len(waiting) == 4 and all(map(is_reading, waiting)))
        raise ConnectionError("the hub is down")

    def is_reading(thread):
        frame = sys._current_frames().get(thread)
        return thread == threading.get_ident() or not frame or frame.f_code.co_name == "value"

    def read():
        waiting.append(threading.get_ident())
        return model.value

    model = rr.broadcast(load=load)
    with ThreadPoolExecutor(4) as pool:
        errors = [each.exception() for each in [pool.submit(read) for _ in range(4)]]
    assert len(tries) == 1 and all("the hub is down" in str(error) for error in errors)
    with pytest.raises(ConnectionError):
        _ = model.value
    assert len(tries) == 2


def test_a_forked_process_can_be_the_first_to_read_a_value(tmp_path, runner):
    shared = rr.broadcast(np.ones(200_000))

    def mapper(_, line):
        mine, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: theirs.send(float(shared.value.sum()))
        )
        child.start()
        yield None, mine.poll(5) and mine.recv()
        child.kill()
        child.join()

    job = rr.Job(mapper, reducers=0, output_format=rr.RecordOutput())
    assert values(job, write(tmp_path / "one", "0\n"), tmp_path / "out", runner) == [200_000]


def test_a_job_inside_a_task_reads_its_broadcasts_and_unloads_none(lines, tmp_path, runner):
    shared, model = rr.broadcast(5), rr.broadcast(load=lambda: os.urandom(8))

    def mapper(_, line):
        loaded = model.value
        ((_, inner),) = rr.Job(lambda *_: [(0, shared.value)]).apply([(0, 0)])
        yield None, (inner, os.getpid(), loaded)

    got = values(over_lines(mapper, max_attempts=1), lines, tmp_path / "out", runner)
    assert {each[0] for each in got} == {5}
    assert len(set(got)) == len({each[1] for each in got})


@pytest.mark.long
def test_a_value_may_hold_a_cached_function_of_the_script(lines, tmp_path):
    script = """if True:
        import functools, rayreduce as rr
        @functools.cache
        def double(text): return 2 * text
        shared = rr.broadcast([double])
        job = rr.Job(lambda _, line: [(shared.value[0](line), 1)], max_attempts=1)
        assert next(iter(job.run("in", "out", runner="ray").records())) == ("00", "1")
    """
    subprocess.run([sys.executable, write(tmp_path / "main.py", script)], cwd=tmp_path, check=True)


def test_a_load_is_as_its_first_job_had_it(lines, tmp_path, runner, monkeypatch):
    class Model:
        size = "small"

        def __init__(self):
            global LOADED
            self.made = LOADED = VERSION.value, self.size

    def mapper(_, line):
        if reads:
            yield None, (model.value.made, LOADED, VERSION.value, Model.size)
            assert isinstance(model.value, Model)

    model, reads = rr.broadcast(load=Model), False
    monkeypatch.setitem(globals(), "VERSION", rr.broadcast(1))
    assert values(over_lines(mapper), lines, tmp_path / "first", runner) == []
    globals()["VERSION"], Model.size, reads = rr.broadcast(2), "large", True
    got = values(over_lines(mapper, max_attempts=1), lines, tmp_path / "second", runner)
    assert got == [((1, "small"), (1, "small"), 2, "large")] * 4


def test_the_drivers_value_of_a_load_is_its_own(lines, tmp_path, runner):
    table = rr.broadcast(load=lambda: {"rate": 1})
    table.value["rate"] = 2
    job = over_lines(lambda *_: [(None, table.value["rate"])])
    assert values(job, lines, tmp_path / "out", runner) == [1] * 4 and table.value == {"rate": 2}


def test_a_loads_files_last_as_long_as_its_value(lines, tmp_path, runner):
    files = [write(tmp_path / "model" / "weights", "7").parent, write(tmp_path / "bias", "1")]

    def reader(paths, **settings):
        def mapper(*_):
            folder, bias = paths.value
            yield None, ((folder / "weights").read_text() + bias.read_text(), folder)

        return over_lines(mapper, max_attempts=1, **settings)

    paths = rr.broadcast(load=lambda: list(map(Path, rr.context().files.values())))
    job = reader(paths, files=files)
    got = [each for name in "ab" for each in values(job, lines, tmp_path / name, runner)]
    assert [text for text, _ in got] == ["71"] * 8
    del job, paths
    gc.collect()
    assert runner == "ray" or not got[0][1].exists()


def test_a_shipped_folder_is_beside_the_other_files(lines, tmp_path, runner):
    files = [write(tmp_path / "bin" / "tool", "").parent, write(tmp_path / "config", "c")]
    job = over_lines(
        lambda *_: [(None, Path(rr.context().files["bin"], "..", "config").read_text())],
        files=files,
    )
    assert values(job, lines, tmp_path / "out", runner) == ["c"] * 4


def test_an_async_client_serves_later_attempts_and_jobs(lines, tmp_path, runner):
    class Client:
        def __init__(self):
            self.requests, self.strays = asyncio.Queue(), []
            self.server = asyncio.create_task(self.serve())

        async def serve(self):
            while True:
                (await self.requests.get()).set_result("answer")

    async def forever():
        await asyncio.Event().wait()

    async def mapper(_, line):
        importlib.import_module(__name__).VERSION = line  # in the attempt's copy
        client = shared.value
        assert all(stray.cancelled() for stray in client.strays) and line == VERSION
        client.strays.append(asyncio.create_task(forever()))
        client.requests.put_nowait(answer := asyncio.get_running_loop().create_future())
        yield None, await asyncio.wait_for(answer, 5)

    shared = rr.broadcast(load=Client)
    for name in "ab":
        job = over_lines(mapper, max_attempts=1)
        assert values(job, lines, tmp_path / name, runner) == ["answer"] * 4
    assert VERSION is None


@pytest.mark.long
def test_a_call_that_blocks_the_shared_loop_does_not_block_its_retry(tmp_path):
    async def mapper(_, line):
        assert loop.value is asyncio.get_running_loop()
        if rr.context().attempt == 0:
            wait_until((tmp_path / "free").exists)
        yield None, line

    loop = rr.broadcast(load=asyncio.get_running_loop)
    job = over_lines(mapper, task_timeout=0.5, max_attempts=2)
    try:
        assert values(job, write(tmp_path / "one", "a\n"), tmp_path / "out", "inline") == ["a"]
    finally:
        (tmp_path / "free").touch()


def test_a_load_that_gives_a_coroutine_is_refused():
    model = rr.broadcast(load=lambda: asyncio.sleep(0))
    with pytest.raises(rr.JobFailed, match="plain function"):
        rr.Job(lambda *_: [(0, model.value)]).apply([(0, 0)])


def test_each_run_imports_from_its_own_shipped_folder(lines, tmp_path, runner):
    def mapper(*_):
        sys.path.insert(0, rr.context().files["plugins"])
        import shipped_plugin

        yield None, (shipped_plugin.RATE, os.path.exists(shipped_plugin.__file__))

    for rate in (1, 22):
        folder = write(tmp_path / "plugins" / "shipped_plugin.py", f"RATE = {rate}").parent
        job = over_lines(mapper, files=[folder])
        assert values(job, lines, tmp_path / str(rate), runner) == [(rate, True)] * 4


def test_a_copy_of_a_shipped_file_is_writable(lines, tmp_path):
    def mapper(*_):
        yield shutil.copy(rr.context().files["in"], tmp_path / "copy").name, 1

    rr.Job(mapper, files=[lines]).apply([(0, 0)])
    assert (tmp_path / "copy").stat().st_mode & 0o200


def test_dates_and_masked_arrays_are_shared_too():
    dates = np.array(["2020-01-01", "NaT", "2021-03-04"], "M8[D]")
    arrays = [
        dates,
        dates[::2],
        dates - dates[0],
        np.ma.array(dates),
        np.ma.array([1, 2], mask=[0, 1], fill_value=7),
    ]
    for array, shared in zip(arrays, rr.broadcast(arrays).value, strict=True):
        assert repr(shared) == repr(array) and not shared.flags.writeable
    assert not shared.mask.flags.writeable


def test_calls_beside_an_earlier_jobs_load_have_their_own_jobs_classes(lines, tmp_path, runner):
    class Model:
        size = "small"

        def __init__(self):
            (tmp_path / "loading").touch()
            wait_until((tmp_path / "seen").exists)
            self.made = Model.size

    def mapper(_, line):
        if line == "0":
            yield None, model.value.made
        elif line == "1":
            wait_until((tmp_path / "loading").exists)
            yield None, Model.size
            (tmp_path / "seen").touch()

    model = rr.broadcast(load=Model)
    job = rr.Job(mapper, reducers=0, concurrency=2, output_format=rr.RecordOutput())
    assert job.apply([(0, "neither")]) == []
    Model.size = "large"
    assert values(job, lines, tmp_path / "out", runner) == ["small", "large"]
