"""A job's own modules reach the slots, as they are now."""

import functools
import importlib
import subprocess
import sys
import textwrap

import pytest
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
        LOCK = threading.Lock()
        def mapper(_, line):
            with LOCK:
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
