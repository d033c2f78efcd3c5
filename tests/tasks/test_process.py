"""What a task finds in its process, and what it leaves there for the next job."""

import asyncio
import builtins
import csv
import decimal
import gc
import importlib
import io
import json
import locale
import logging
import math
import multiprocessing
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Optional
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import ray
from clusters import Cluster, wait_until
from gates import is_running
from helpers import local_ray, write

import rayreduce as rr
from rayreduce.records.allocator import private_memory
from rayreduce.runtime.environment import DriverEnvironment, umask
from rayreduce.tasks.code import timezone

TABLE = None
pytestmark = pytest.mark.filterwarnings("ignore:odd", "ignore:divide by zero")


@pytest.fixture(scope="module")
def one_slot():
    with local_ray(slots=1):
        yield


@pytest.fixture
def call(tmp_path):
    """What a function returns in a task."""
    source = write(tmp_path / "in", "line\n")

    def call(function, runner="ray", **settings):
        job = rr.Job(
            lambda *_: [(None, function())],
            reducers=0,
            output_format=rr.RecordOutput(),
            max_attempts=1,
            **settings,
        )
        ((_, value),) = job.run(source, tmp_path / "out", True, runner).records()
        return value

    return call


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """On the driver's `sys.path`."""
    (folder := tmp_path / "modules").mkdir()
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


class Odd(UserWarning):
    pass


def fails(function):
    try:
        function()
    except Exception:
        return True
    return False


def travelling():
    return {
        "decimal": str(decimal.Decimal(2) / 3),
        "time": time.strftime("%H %Z", time.localtime(0)),
        "locale": locale.setlocale(locale.LC_COLLATE),
        "argv": sys.argv[:],
        "logging": [logging.getLogger(name).getEffectiveLevel() for name in ("", "mine.part")],
        "csv": (csv.field_size_limit(), sorted(csv.list_dialects())),
        "warnings": fails(lambda: warnings.warn("odd", Odd, stacklevel=1)),
        "numpy": (fails(lambda: np.ones(1) / 0), str(np.array([1 / 3]))),
        "limits": (sys.getrecursionlimit(), sys.get_int_max_str_digits()),
    }


def change_travelling():
    decimal.getcontext().prec = 3
    os.environ["TZ"] = "Asia/Tokyo"
    time.tzset()
    locale.setlocale(locale.LC_COLLATE, "C.UTF-8")
    sys.argv.append("needle")
    logging.getLogger().setLevel(logging.INFO)
    logging.getLogger("mine").setLevel(logging.ERROR)
    csv.field_size_limit(77_777)
    csv.register_dialect("pipes", delimiter="|")
    warnings.simplefilter("error", Odd)
    np.seterr(divide="raise")
    np.set_printoptions(precision=2)
    sys.setrecursionlimit(2345)
    sys.set_int_max_str_digits(9999)


@contextmanager
def changed_driver():
    with ExitStack() as stack:
        stack.callback(time.tzset)
        for context in (
            *(decimal.localcontext(), warnings.catch_warnings(), np.errstate(), np.printoptions()),
            *(mock.patch.dict(os.environ), mock.patch("sys.argv", sys.argv[:])),
        ):
            stack.enter_context(context)
        stack.callback(locale.setlocale, locale.LC_COLLATE, locale.setlocale(locale.LC_COLLATE))
        stack.callback(logging.root.setLevel, logging.root.level)
        stack.callback(logging.getLogger("mine").setLevel, 0)
        stack.callback(csv.field_size_limit, csv.field_size_limit())
        stack.callback(csv.unregister_dialect, "pipes")
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        stack.callback(sys.set_int_max_str_digits, sys.get_int_max_str_digits())
        change_travelling()
        yield


def settings():
    return travelling() | {
        "os": (dict(os.environ), os.getcwd(), umask(), sys.path[:], socket.getdefaulttimeout()),
        "signal": signal.getsignal(signal.SIGUSR1),
        "handlers": len(logging.getLogger("mine").handlers),
        "stdout": (type(sys.stdout).__name__, sys.stdout.closed),
        "others": (gc.isenabled(), pa.cpu_count(), multiprocessing.get_start_method(True)),
    }


def change_settings():
    change_travelling()
    os.environ["PASSWORD"] = "of another job"
    os.chdir("/")
    os.umask(0o027)
    sys.path.append("/nowhere")
    socket.setdefaulttimeout(55)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    logging.getLogger("mine").addHandler(logging.NullHandler())
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
    gc.disable()
    pa.set_cpu_count(5)
    multiprocessing.set_start_method("spawn", force=True)
    random.seed(0)


@pytest.mark.usefixtures("one_slot")
class TestOneSlot:
    def test_the_drivers_settings_travel(self, call, runner):
        plain = travelling()
        with changed_driver():
            changed = travelling()
            assert call(travelling, runner) == changed
        assert all(changed[name] != plain[name] for name in plain)
        assert call(travelling, runner) == plain

    def test_a_slots_settings_are_put_back(self, call):
        before = call(lambda: (os.getpid(), settings()))
        call(change_settings)
        *after, number = call(lambda: (os.getpid(), settings(), random.random()))
        assert tuple(after) == before and number != random.Random(0).random()

    def test_patches_are_undone(self, call):
        def look():
            import fractions

            return (
                (os.getpid(), json.dumps([math.pi, 1]), hasattr(builtins, "answer")),
                (str(fractions.Fraction(1, 2)), "faked" in sys.modules, os.path.basename("a/b")),
                (resource.getrlimit(resource.RLIMIT_CPU), signal.alarm(0)),
                asyncio.get_event_loop_policy().get_event_loop().is_closed(),
            )

        def patch():
            import fractions

            math.pi, builtins.answer = 3, 42
            json.JSONEncoder.item_separator = ";"
            fractions.Fraction.__str__ = lambda _: "half"
            sys.modules["faked"] = mock.Mock()
            mock.patch("shlex.quote", str.upper).start()
            resource.setrlimit(resource.RLIMIT_CPU, (99_999, -1))
            signal.alarm(999)
            asyncio.run(asyncio.sleep(0))
            return os.getpid()

        slot = call(patch)
        assert call(lambda: __import__("shlex").quote("a")) == "a"
        assert call(look) == (
            (slot, f"[{math.pi}, 1]", False),
            ("1/2", False, "b"),
            (resource.getrlimit(resource.RLIMIT_CPU), 0),
            False,
        )

    def test_an_edited_module_on_the_path_is_imported_afresh(self, call, folder):
        name = "my_rates"  # which the driver cannot see that the job imports
        for rate in (19, 200):
            write(folder / f"{name}.py", f"VAT = {rate}")
            assert call(lambda: importlib.import_module(name).VAT) == rate

    @pytest.mark.long
    def test_a_library_keeps_what_its_import_did(self, call, folder):
        (folder / "my_library-1.dist-info").mkdir()
        text = """if True:
            import os, shlex, threading
            os.environ["LIBRARY"] = "imported"
            shlex.join = lambda words: "joined"
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            def patch_all():
                shlex.split = lambda text: "patched"
        """
        write(folder / "my_library.py", text)

        def look():
            import shlex

            import my_library  # noqa: F401

            return os.getpid(), os.environ["LIBRARY"], shlex.join([]), shlex.split("a")

        slot, *first = call(look)
        assert call(look) == (slot, *first) == (slot, "imported", "joined", ["a"])
        call(lambda: __import__("my_library").patch_all())
        assert call(lambda: __import__("shlex").split("a")) == ["a"]

    @pytest.mark.long
    @pytest.mark.parametrize(
        "leave",
        [
            lambda: threading.Thread(target=time.sleep, args=[999], daemon=True).start(),
            lambda: ThreadPoolExecutor(1).submit(lambda: time.sleep(999)) and None,
            lambda: subprocess.Popen(["sleep", "999"]).pid,
            lambda: sys.stdout.close(),
        ],
        ids=["thread", "busy pool", "child", "closed stdout"],
    )
    def test_a_slot_that_cannot_be_put_back_is_replaced(self, call, leave):
        left = call(lambda: (os.getpid(), leave()))
        assert call(lambda: print("hello") or os.getpid()) != left[0]
        wait_until(lambda: not any(is_running(pid) for pid in left if pid))

    @pytest.mark.long
    def test_an_ordinary_job_keeps_its_slot(self, call):
        def ordinary():
            import duckdb
            import pandas as pd

            precision = pd.get_option("display.precision")
            pd.set_option("display.precision", 2)
            table = pa.Table.from_pandas(pd.DataFrame({"a": [1, 2]}))
            table.group_by("a").aggregate([])
            duckdb.sql("select 1").fetchall()
            globals()["POOL"] = pool = ThreadPoolExecutor(2)
            list(pool.map(abs, range(9)))
            with multiprocessing.get_context("fork").Pool(1) as processes:
                processes.apply(abs, [1])
            subprocess.run(["true"])
            return os.getpid(), precision

        assert len({call(ordinary) for _ in range(3)}) == 1

    @pytest.mark.long
    def test_jobs_that_take_turns_stay_apart(self, tmp_path):
        source = write(tmp_path / "lines", "line\n" * 3)

        def submit(name):
            def mapper(*_):
                yield os.environ.setdefault("WHOSE", name), time.monotonic()
                if name == "a":
                    threading.Timer(999, print).start()

            job = rr.Job(mapper, input_format=rr.NLineInput(1), reducers=0, max_attempts=1)
            return job.submit(source, tmp_path / name, runner="ray")

        handles = {name: submit(name) for name in "ab"}
        for name, handle in handles.items():
            assert [key for key, _ in handle.result().records()] == [name] * 3
            assert {attempt.ending for attempt in handle.attempts()} == {"succeeded"}

    def test_what_a_load_made_outlasts_its_job(self, call, folder, runner):
        write(folder / "my_net.py", "class Net:\n def run(self): import my_late; return my_late.N")
        write(folder / "my_late.py", "N = 7")

        class Model:
            def __init__(self):
                global OFFSET
                import my_net

                self.net, OFFSET = my_net.Net(), 100
                self.server = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
                self.thread = threading.Thread(target=self.server.wait, daemon=True)
                self.thread.start()

            def score(self):
                return self.net.run() + OFFSET

        def use():
            import my_net

            value = model.value
            assert isinstance(value, Model) and isinstance(value.net, my_net.Net)
            return value.server.pid, value.thread.is_alive(), value.score()

        model = rr.broadcast(load=Model)
        first = call(use, runner)
        with pytest.raises(rr.JobFailed, match="ZeroDivisionError"):
            call(lambda: 1 / 0, runner)
        assert call(use, runner) == first == (first[0], True, 107)
        call(lambda: model.value.server.stdin.close(), runner)

    def test_a_loads_variables_are_for_its_jobs_and_its_rounding_for_itself(self, call):
        def load():
            os.environ["API_KEY"], decimal.getcontext().prec = "secret", 3
            return decimal.Decimal(1)

        def use():
            return model.value / 3, os.environ.get("API_KEY")

        model = rr.broadcast(load=load)
        for _ in range(2):
            assert call(use) == (decimal.Decimal(1) / 3, "secret")
            assert call(lambda: os.environ.get("API_KEY")) is None

    @pytest.mark.long
    def test_a_thread_that_starts_beside_a_load_is_the_jobs(self, call):
        class Seen:
            load = stray = False

        def until(name):
            while not getattr(Seen, name):
                time.sleep(0.001)

        def load():
            Seen.load = True
            until("stray")

        def leave_a_thread():
            (loader := threading.Thread(target=lambda: model.value)).start()
            until("load")
            threading.Thread(target=lambda: time.sleep(999), daemon=True).start()
            Seen.stray = True
            loader.join()
            return os.getpid()

        model = rr.broadcast(load=load)
        assert call(leave_a_thread) != call(os.getpid)

    def test_a_class_forgets_what_an_earlier_attempt_gave_it(self, call):
        class Holder:
            pass

        def look():
            seen, Holder.seen = hasattr(Holder, "seen"), True
            return seen

        assert [call(look), call(look)] == [False, False]

    @pytest.mark.long
    @pytest.mark.parametrize("where", ["global", "class", "made"])
    def test_memory_is_flat_over_rounds(self, call, where, runner, monkeypatch):
        def one_round():
            monkeypatch.setitem(globals(), "TABLE", np.ones(5_000_000 * (where == "global")))

            class Row:
                table = np.ones(5_000_000 * (where == "class"))

            def look():
                global MADE
                MADE = np.ones(5_000_000 * (where == "made")), look, Optional[Row]  # noqa: UP045
                return private_memory() + 0 * len(TABLE)

            try:
                return call(look, runner), private_memory()
            finally:
                monkeypatch.undo()

        for memory in zip(*(one_round() for _ in range(6)), strict=True):  # task's, driver's
            assert max(memory) < memory[1] + 60e6, memory

    def test_a_task_gets_the_drivers_object(self, call, runner):
        reference = ray.put(np.ones(3))
        assert call(lambda: float(ray.get(reference).sum()), runner, task_timeout=10) == 3

    def test_a_slots_cores_and_accelerators_are_its_own(self, call, monkeypatch):
        names = ("CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS", "OMP_NUM_THREADS", "OTHER")
        for name in names:
            monkeypatch.setenv(name, "17")
        assert call(lambda: [name for name in names if os.environ.get(name) == "17"]) == ["OTHER"]


@pytest.mark.long
def test_an_inline_job_gives_the_driver_its_process_back(tmp_path):
    script = f"""if True:
        import sys; sys.path[:0] = {[os.path.dirname(__file__), *sys.path]!r}
        import os, random, threading, rayreduce as rr, test_process as t
        def mapper(*_):
            sys.stdout.close()
            t.change_settings()
            yield 0, 0
        before = t.settings(), random.getstate()
        rr.Job(mapper).apply([(0, 0)])
        assert (t.settings(), random.getstate()) == before

        def other_thread():
            while not os.path.exists("began"): pass
            os.environ["THEIRS"] = "kept"
        def waits(*_):
            open("began", "w").close()
            while "THEIRS" not in os.environ: pass
        threading.Thread(target=other_thread, daemon=True).start()
        rr.Job(waits).apply([(0, 0)])
        print(os.environ["THEIRS"])
    """
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE).stdout == b"kept\n"


@pytest.mark.long
def test_settings_and_modules_reach_a_cluster(call, folder, tmp_path):
    write(folder / "my_unimported.py", "RATE = 3")
    with Cluster(tmp_path, nodes=1), changed_driver():
        assert call(travelling) == travelling()
        assert call(lambda: __import__("my_unimported").RATE) == 3
        own = {"env_vars": {"TZ": "UTC"}}
        assert call(travelling, runtime_env=own)["time"] == "00 UTC"


def test_a_zone_that_a_node_lacks_comes_with_its_rules(tmp_path, monkeypatch):
    with ExitStack() as stack:
        stack.callback(time.tzset)
        stack.enter_context(mock.patch.dict(os.environ, TZ="Asia/Tokyo"))
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        timezone.adopt(timezone.current()._replace(name="Nowhere/Known"))
        assert time.localtime(0).tm_hour == 9


def test_a_runtime_envs_packages_go_before_the_drivers():
    assert DriverEnvironment.here({}, {"env_vars": {"A": "1"}}).path_is_first
    assert not DriverEnvironment.here({}, {"pip": ["six"]}).path_is_first
