"""A job's own modules reach the slots, as they are now."""

import functools
import importlib
import os
import pickle
import pkgutil
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from gates import Gate
from helpers import write

import rayreduce as rr

SETTING = "first"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder of modules that only the driver can import."""
    monkeypatch.syspath_prepend(folder := tmp_path / "project")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)

    def module(name, text):
        write(folder / name, textwrap.dedent(text))
        importlib.invalidate_caches()

    yield module
    for name in set(sys.modules) - before:
        if name.startswith("my_"):
            del sys.modules[name]


@pytest.fixture
def run(tmp_path, runner):
    def run(mapper, reducer=None):
        source = write(tmp_path / "in", "line\n")
        result = rr.Job(mapper, reducer).run(source, tmp_path / "out", True, runner)
        return list(result.records())

    return run


def test_a_modules_own_type_hints_travel(project, run):
    project(
        "my_hints.py",
        """
        from typing import Callable, Generic, NewType, ParamSpec, TypeVar

        T, P, Name = TypeVar("T", bound="Box"), ParamSpec("P"), NewType("Name", str)

        class Box(Generic[T]):
            def get(self, item: T, _: Callable[P, T] | None = None) -> Name:
                return Name(item)

        def mapper(_, line):
            yield Box[int]().get(line), 1
        """,
    )
    assert run(importlib.import_module("my_hints").mapper) == [("line", "1")]


def test_edited_modules_take_effect(project, run):
    project(
        "my_job.py",
        """
        import my_early
        def mapper(_, line):
            from my_package.late import WORD
            yield my_early.word(), WORD
    """,
    )
    project("my_package/__init__.py", "")
    for word in ("one", "two"):
        project("my_early.py", f"def word(): return {word!r}")
        project("my_package/late.py", f"WORD = {word!r}")
        importlib.reload(importlib.import_module("my_early"))
        assert run(importlib.import_module("my_job").mapper) == [(word, word)]


class Labeller:
    def __call__(self, _, line):
        yield SETTING, line


def test_globals_travel_as_they_stand(run, monkeypatch):
    assert run(Labeller()) == [("first", "line")]
    monkeypatch.setitem(globals(), "SETTING", "second")
    assert run(Labeller()) == [("second", "line")]


def test_a_modules_functions_and_attributes_are_one_namespace(project, run):
    project(
        "my_words.py",
        """
        import enum, functools
        class Kind(enum.Enum):
            COMMON = 1
        NAMES, STOP = {Kind.COMMON: "common"}, set()
        def load():
            global STOP
            STOP = {"line"}
        @functools.cache
        def name(kind):
            return NAMES.get(kind, "unknown")
    """,
    )
    words = importlib.import_module("my_words")

    def mapper(_, line):
        words.load()
        yield line in words.STOP, words.name(words.Kind.COMMON)

    assert run(mapper) == [("True", "common")]
    assert not words.STOP


class Decorated:
    seen = []  # noqa: RUF012

    @functools.cached_property
    def base(self):
        return 100

    def __call__(self, _, line):
        self.seen.append(line)
        yield len(self.seen), size(line) + size(self.base) + fibonacci(10)


@functools.lru_cache(maxsize=32)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def size(thing):
    return thing


size.register(str, len)


def test_functools_decorators_travel_and_class_state_is_fresh(run):
    assert run(Decorated()) == run(Decorated()) == [("1", "159")]
    assert Decorated.seen == []


def test_a_module_that_will_not_pickle_is_imported_instead(project, run):
    project(
        "my_locked.py",
        """
        import threading
        LOCKS = [threading.Lock()]
        def mapper(_, line):
            with LOCKS[0]:
                yield line, "locked"
    """,
    )
    assert run(importlib.import_module("my_locked").mapper) == [("line", "locked")]


def test_values_of_the_users_own_classes(project, run):
    project(
        "my_shapes.py",
        """
        import dataclasses
        @dataclasses.dataclass
        class Point:
            x: int
    """,
    )
    point = importlib.import_module("my_shapes").Point

    class Local:
        pass

    def reducer(_, values):
        first, second = values
        yield first == point(1), isinstance(second, Local)

    assert run(lambda *_: [(0, point(1)), (0, Local())], reducer) == [("True", "True")]


def test_a_script_with_its_own_classes_and_a_sibling(tmp_path):
    write(tmp_path / "code" / "sibling.py", "def shout(text): return text.upper()")
    script = write(
        tmp_path / "code" / "main.py",
        textwrap.dedent("""
        import collections, rayreduce as rr
        Word = collections.namedtuple("Word", "text")
        def mapper(_, line):
            import sibling
            yield Word(line), Word(sibling.shout(line))
        for runner in ("ray", "inline"):
            job = rr.Job(mapper, lambda k, v: [(k.text, next(v))], output_format=rr.RecordOutput())
            result = job.run("in", runner, runner=runner)
            assert list(result.records()) == [("a", Word("A"))]
            next_job = rr.Job(lambda _, word: [(word.text, None)])
            after = next_job.run(result, runner + "2", runner=runner)
            assert list(after.records()) == [("A", "")]
        print("both ran")
    """),
    )
    write(tmp_path / "in", "a\n")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, stdout=subprocess.PIPE)
    assert done.stdout == b"both ran\n"


def test_a_module_imported_in_a_task_is_as_it_stands_and_is_the_tasks_own(project, run):
    project("my_rates.py", "class Limits: top = 1\nRATE, SEEN = 1, []\ndef rate(): return RATE")
    project("my_locked.py", "import threading\nLOCAL, RATE = threading.local(), 1")
    project("my_deep.py", "RATE = 1")
    project("my_unimported.py", "from my_deep import RATE")
    rates, locked, deep = map(importlib.import_module, ("my_rates", "my_locked", "my_deep"))
    rates.RATE, rates.Limits.top, locked.RATE, deep.RATE = 2, 3, 4, 5

    def mapper(_, line):
        import my_locked
        import my_rates
        from my_unimported import RATE

        yield my_rates.rate(), (my_rates.Limits.top, my_locked.RATE, RATE)
        my_rates.RATE = 6
        my_rates.SEEN.append(line)
        yield importlib.import_module("my_rates").rate(), len(my_rates.SEEN)

    assert run(mapper) == [("2", "3\t4\t5"), ("6", "1")]
    assert (rates.RATE, rates.SEEN, type(rates)) == (2, [], type(sys))


def test_a_flag_does_not_travel_without_the_state_that_it_describes(project, run):
    project(
        "my_service.py",
        """
        import threading
        connected, connection = False, None
        def connect():
            global connected, connection
            if not connected:
                connected, connection = True, [threading.Lock()]
            return connection
    """,
    )
    importlib.import_module("my_service").connect()

    def mapper(_, line):
        import my_service

        yield line, my_service.connect()[0].locked()

    assert run(mapper) == [("line", "False")]


def test_inline_the_drivers_other_threads_keep_their_own_modules(project, tmp_path):
    project("my_state.py", "VALUE = 'driver'")
    state, gate = importlib.import_module("my_state"), Gate(tmp_path / "gate")

    def mapper(_, line):
        import my_state

        my_state.VALUE = "task"
        gate.wait()
        with ThreadPoolExecutor(1) as threads:
            yield line, threads.submit(lambda: my_state.VALUE).result()

    source = write(tmp_path / "in", "line\n")
    handle = rr.Job(mapper).submit(source, tmp_path / "out", runner="inline")
    gate.arrivals()
    seen, state.VALUE = state.VALUE, "driver, later"
    gate.open()
    assert list(handle.result().records()) == [("line", "task")]
    assert (seen, state.VALUE) == ("driver", "driver, later")


def test_a_process_pool_runs_the_tasks_copy_of_a_function(project, run):
    project(
        "my_pooled.py",
        """
        import concurrent.futures, dataclasses, multiprocessing
        FACTOR = 1
        @dataclasses.dataclass
        class Box:
            value: int
        def mapper(_, line):
            global FACTOR
            FACTOR += 1
            context = multiprocessing.get_context("fork")
            with context.Pool(1) as pool:
                yield "pool", pool.map(plain, [Box(2)]) == [Box(6)]
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                yield "executor", pool.submit(plain, Box(3)).result().value
        def plain(box):
            return Box(box.value * FACTOR)
    """,
    )
    pooled = importlib.import_module("my_pooled")
    pooled.FACTOR = 2
    assert run(pooled.mapper) == [("executor", "9"), ("pool", "True")]


def test_a_borrowed_random_function_does_not_repeat_itself(run):
    draw = random.random
    with ThreadPoolExecutor(1) as thread:
        first, second = (thread.submit(run, lambda *_: [(draw(), 0)]).result() for _ in "12")
    assert first != second


@pytest.mark.long
def test_a_scripts_names_can_be_pickled_and_unpickled_in_a_task(tmp_path):
    script = """
        import multiprocessing, pickle, threading, rayreduce as rr
        WEIGHT, LOCK = 3, threading.Lock()
        class Base:
            def score(self): return helper(self)
        class Model(Base):
            pass
        def helper(model): return WEIGHT * isinstance(model, Model)
        def locked(): return LOCK
        def double(number): return 2 * number
        def mapper(_, line):
            with open("model", "rb") as file:
                model = pickle.load(file)
            yield "saved", pickle.loads(pickle.dumps(model)).score()
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    yield method, pool.apply(double, [4])
        if __name__ == "__main__":
            WEIGHT = 5
            with open("model", "wb") as file:
                pickle.dump(Model(), file)
            for runner in ("ray", "inline"):
                result = rr.Job(mapper, max_attempts=1).run("in", runner, runner=runner)
                assert dict(result.records()) == {"saved": "5", "fork": "8", "spawn": "8"}
                kept = rr.Job(lambda *_: [(0, helper)], output_format=rr.RecordOutput())
                result = kept.run("in", runner + "2", runner=runner)
                result = rr.Job(lambda _, f: [(f(0), 0)]).run(result, runner + "3", runner=runner)
                assert list(result.records()) == [("0", "0")]
    """
    write(tmp_path / "in", "a\n")
    path = write(tmp_path / "main.py", textwrap.dedent(script))
    subprocess.run([sys.executable, path], cwd=tmp_path, check=True)


@pytest.mark.long
def test_values_that_only_the_driver_uses_stay_with_it(tmp_path):
    write(tmp_path / "vault.py", "import os\nPASSWORD = os.environ['DB_PASSWORD']")
    write(tmp_path / "rates.py", "RATE = 'unset'")
    write(tmp_path / "prices.py", "from rates import RATE")
    script = """
        import json, os, rates, vault, rayreduce as rr
        from rayreduce.spec.program import Program
        from rayreduce.tasks.package import pack
        TOKEN, rates.RATE = os.environ["DB_PASSWORD"].upper(), "wanted".upper()
        def notify(): return TOKEN
        def mapper(_, line):
            import prices
            yield json.loads(line).payload, prices.RATE
        sent = pack(Program("id", (rr.Job(mapper),), (), "out")).package
        assert rates.RATE.encode() in sent
        assert vault.PASSWORD.encode() not in sent and TOKEN.encode() not in sent
    """
    path = write(tmp_path / "main.py", textwrap.dedent(script))
    subprocess.run([sys.executable, path], env=os.environ | {"DB_PASSWORD": "hunter2"}, check=True)


@pytest.mark.parametrize("way", ["computed", "resolved", "unpickled"])
def test_a_module_that_no_statement_imports_keeps_its_values(project, run, way):
    project("my_hidden.py", "RATE = 1\ndef rate(): return RATE")
    project("my_anchor.py", "def same(value): return value")
    (hidden := importlib.import_module("my_hidden")).RATE = 2
    same = importlib.import_module("my_anchor").same
    name, saved = "my_hidden", pickle.dumps(hidden.rate)
    find = {
        "computed": lambda: importlib.import_module(name).rate,
        "resolved": lambda: pkgutil.resolve_name("my_hidden:rate"),
        "unpickled": lambda: pickle.loads(saved),
    }[way]
    assert run(lambda _, line: [(line, same(find()()))]) == [("line", "2")]


def test_the_names_in_a_package_of_the_first_release_still_resolve():
    names = ["_cached", "_dispatching", "_fill_class", "_new_module", "_same"]
    for module, name in [("code", "Code"), *(("pickling", name) for name in names)]:
        assert callable(pickle.loads(f"crayreduce.tasks.{module}\n{name}\n.".encode()))


@pytest.mark.parametrize("kind", ["Lock", "RLock", "Condition", "Semaphore", "BoundedSemaphore"])
def test_a_module_with_a_lock_travels_as_it_stands(project, run, kind):
    project(
        "my_guarded.py",
        f"""
        import threading
        LOCK, TABLE = threading.{kind}(), {{}}
        class Cache:
            lock = threading.{kind}()
        def mapper(_, line):
            with LOCK, Cache.lock:
                yield line, TABLE.pop(line)
    """,
    )
    (guarded := importlib.import_module("my_guarded")).TABLE["line"] = "found"
    assert run(guarded.mapper) == [("line", "found")] and guarded.TABLE


def test_a_module_that_travels_as_source_keeps_the_drivers_broadcasts(project, run):
    project(
        "my_queued.py",
        """
        import queue, rayreduce as rr
        QUEUE, RATE, BY_NAME = queue.Queue(), rr.broadcast(0), {}
        def mapper(_, line):
            yield RATE.value + QUEUE.qsize(), BY_NAME[line].value
    """,
    )
    queued = importlib.import_module("my_queued")
    for rate in (1, 2):
        queued.RATE = rr.broadcast(rate)
        queued.BY_NAME["line"] = rr.broadcast(load=functools.partial(abs, rate))
        assert run(queued.mapper) == [(str(rate), str(rate))]
