"""Resets a slot's process between one job and the next, or reports that it cannot be reused."""

import asyncio
import importlib
import linecache
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

import psutil

from rayreduce.runtime.baseline import Baseline, reseed, restore_streams
from rayreduce.runtime.slot.patches import Patches, may_patch
from rayreduce.spec import broadcast
from rayreduce.tasks.code import freeing, travel, watching
from rayreduce.tasks.code.importer import is_users_module
from rayreduce.tasks.code.ownership import is_users, root_of_name, runs_users_code
from rayreduce.tasks.code.settings import Setting

_THREAD_GRACE = 0.1  # seconds for a job's threads to end by themselves
# The search for patches takes 5 ms. It is skipped after a job that used less CPU time than this,
# unless the job's code looks as if it patches something.
_TINY_JOB = 0.1
_LIMITS = [getattr(resource, f"RLIMIT_{name}") for name in ("AS", "CPU", "DATA", "FSIZE", "NOFILE")]


class _Load(NamedTuple):
    """What a broadcast's `load` left in the process."""

    threads: set[threading.Thread]
    children: set[psutil.Process]
    modules: dict[str, float | None]
    """The user's modules that were imported through `sys.path`, with their files' mtimes."""


class SlotProcess:
    def __init__(self) -> None:
        self.job: str | None = None
        """The job that has used the process since it was last reset."""
        self._began = 0.0
        self._baseline: Baseline | None = None
        self._code: set[CodeType] = set()
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._loads: dict[str, _Load] = {}
        self._loading: dict[str, set[threading.Thread]] = {}
        """For each `load` that is running: its thread, and those that it has started."""
        self._path_modules: set[str] = set()
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._identity = self._irreversible()
        travel.report_code = self._code.update
        self._hooks = ExitStack()
        self._hooks.enter_context(watching.imports.watched(self._on_import))
        self._hooks.enter_context(watching.threads.watched(self._on_thread))
        self._hooks.enter_context(watching.loads.watched(self._around_load))
        self._patches = Patches()

    def give_to(self, job: str) -> bool:
        """Prepare the process for `job`. Returns False if it could not be reset after the last."""
        self._baseline = self._baseline or Baseline(_SETTINGS)
        is_fit = self.job in (job, None) or self.restore()
        if self.job is None:
            self._began = time.process_time()
        self.job = job
        return is_fit

    def restore(self) -> bool:
        """Undo what the job changed in the process. Returns whether that fully succeeded."""
        assert self._baseline
        try:
            for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
                signal.setitimer(timer, 0)
            restore_streams(self._streams)  # first, or undoing a wrapper would close its stream
            is_tiny = time.process_time() - self._began < _TINY_JOB
            is_plain = is_tiny and not any(map(may_patch, self._code))
            is_fit = is_plain or self._patches.restore(self._code)
            self._baseline.restore()
            self._loads = {k: v for k, v in self._loads.items() if k in broadcast.loaded()}
            self._forget_modules()
            reseed()
            asyncio.set_event_loop_policy(None)  # with its current loop, which may be closed
            self._code.clear()
            self.job = None
            return is_fit and self._irreversible() == self._identity and self._is_quiet()
        except Exception:
            return False

    def children_of_loads(self) -> set[psutil.Process]:
        """The processes that broadcasts' `load` functions started, and their descendants."""
        children = {child for load in self._loads.values() for child in load.children}
        for child in list(children):
            with suppress(psutil.Error):
                children.update(child.children(recursive=True))
        return children

    def _irreversible(self) -> object:
        """The state that cannot be restored. If a job changes it, the slot must exit."""
        streams = [(each.closed, each.encoding, each.errors) for each in self._streams.values()]
        return streams, os.getpriority(os.PRIO_PROCESS, 0), os.geteuid()

    def _forget_modules(self) -> None:
        """Unload the user's modules that came through `sys.path`, since they may be edited."""
        kept = {name: at for load in self._loads.values() for name, at in load.modules.items()}
        for package in list(self._path_modules):
            files = _files_of(package)
            if any(file.endswith(tuple(EXTENSION_SUFFIXES)) for file in files.values()):
                self._path_modules.remove(package)  # compiled code cannot be imported twice
            elif not files or any(kept.get(n, 0) != _modified(f) for n, f in files.items()):
                self._path_modules.remove(package)
                for name in files:
                    del sys.modules[name]
        linecache.clearcache()
        importlib.invalidate_caches()

    def _is_quiet(self) -> bool:
        """Whether the job has left no thread or child process running."""
        if not (self._jobs_threads() or self._jobs_children()):
            return True
        freeing.collect()  # a pool that was left open ends when it is freed
        deadline = time.monotonic() + _THREAD_GRACE
        for thread in self._jobs_threads():
            thread.join(max(deadline - time.monotonic(), 0))
        return not (self._jobs_threads() or self._jobs_children())

    def _jobs_threads(self) -> set[threading.Thread]:
        """The threads that the user's code started or is running in. A library's own may stay."""
        frames = sys._current_frames()
        others = set(threading.enumerate()) - {threading.current_thread()}
        return {
            thread
            for thread in others.difference(*(load.threads for load in self._loads.values()))
            if thread in self._threads or runs_users_code(frames.get(thread.ident or 0))
        }

    def _jobs_children(self) -> set[psutil.Process]:
        if not (children := _children()):
            return set()
        running = set()
        for child in children - self.children_of_loads():
            with suppress(psutil.Error):
                is_helper = "multiprocessing.resource_tracker" in " ".join(child.cmdline())
                if child.status() != psutil.STATUS_ZOMBIE and not is_helper:
                    running.add(child)
        return running

    def _on_thread(self, thread: threading.Thread, starter: FrameType) -> None:
        parent = threading.current_thread()
        of_loads = [load.threads for load in list(self._loads.values())]
        for family in [*of_loads, *self._loading.values()]:
            if parent in family:
                family.add(thread)
        if is_users(starter.f_globals):
            self._threads.add(thread)

    def _on_import(self, name: str) -> watching.Around | None:
        package = name.partition(".")[0]
        if is_users_module(package):
            self._path_modules.add(package)
            return None
        return partial(self._around_import, package not in sys.modules)

    @contextmanager
    def _around_import(self, is_new_package: bool) -> Iterator[None]:
        """Keep what a library's import changes, since the library stays imported."""
        with self._baseline.keeping() if self._baseline else nullcontext():
            yield
        new = self._patches.watch_new_modules()
        if is_new_package and {name.partition(".")[0] for name in new} - sys.stdlib_module_names:
            self._patches.keep_those_by(new)

    @contextmanager
    def _around_load(self, broadcast_name: str) -> Iterator[None]:
        assert self._baseline
        children = _children()
        earlier = {(id(each), name): new for each, name, _, new in self._patches.changes()}
        threads = self._loading[broadcast_name] = {threading.current_thread()}
        try:
            with self._baseline.keeping_load():
                yield
        finally:
            del self._loading[broadcast_name]
        threads.remove(threading.current_thread())
        for each, name, _, new in self._patches.changes():
            key = id(each), name
            is_by_load = key not in earlier or earlier[key] is not new
            if is_by_load and each.owner is not sys.modules:
                each.keep(name, new)
        files = [item for each in self._path_modules.copy() for item in _files_of(each).items()]
        self._loads[broadcast_name] = _Load(
            threads, _children() - children, {name: _modified(file) for name, file in files}
        )


def _files_of(package: str) -> dict[str, str]:
    """The file of each imported module in `package`. Empty unless the package is the user's."""
    if package not in sys.modules or not root_of_name(package):
        return {}
    return {
        name: getattr(module, "__file__", None) or ""
        for name, module in sys.modules.copy().items()
        if name == package or name.startswith(f"{package}.")
    }


def _modified(file: str) -> float | None:
    with suppress(OSError):
        return os.path.getmtime(file)
    return None


def _children() -> set[psutil.Process]:
    if hasattr(os, "waitid"):  # a quick test for no children, since psutil scans every process
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return set()
    return set(psutil.Process().children(recursive=True))


def _set_limits(limits: dict[int, Any]) -> None:
    for kind, limit in limits.items():
        resource.setrlimit(kind, limit)


_SETTINGS = {
    "limits": Setting(lambda: {kind: resource.getrlimit(kind) for kind in _LIMITS}, _set_limits),
    "tracer": Setting(sys.gettrace, sys.settrace),
    "profiler": Setting(sys.getprofile, sys.setprofile),
    "switch interval": Setting(sys.getswitchinterval, sys.setswitchinterval),
}
