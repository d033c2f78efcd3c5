"""A child process with bytes flowing through it.

A thread serves each of its three pipes, so the child works while the task does, and no order of
reads and writes on its side can deadlock. The threads only move bytes: the task's own thread pulls
the input and takes the output.
"""

import fcntl
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from typing import IO, Any, Self

from rayreduce.compat.feeding import Feeder, Pacing
from rayreduce.context import context
from rayreduce.sizes import KiB, MiB

Chunk = bytes | memoryview

_QUEUED = 8 * MiB  # each way: enough to keep the child busy while the task sorts or merges
_PIPE_SIZE = MiB  # the most that Linux gives without privilege
_SMALL_TRANSFER, _PAUSE = (
    16 * KiB,
    0.003,
)  # after a read this short, sleep this long to let the pipe fill
_POLL = 0.1  # seconds between checks for a cancel

# Leads the child's process group, and kills the group once its own stdin closes, as it does even
# when this process gets SIGKILL. The subshell waits because Ray kills an actor's direct children.
_GUARD = ["/bin/sh", "-c", "(read _ || kill -9 0); kill -9 0"]


class CommandFailed(Exception):
    """A command failed. Another attempt might succeed."""


class Process:
    """Runs `arguments` on the chunks of `stdin`. Leaving the `with` kills whatever it started."""

    def __init__(
        self,
        arguments: Sequence[str],
        stdin: Iterator[Chunk],
        on_stderr: Callable[[bytes], None],
        *,
        folder: str,
        env: Mapping[str, str],
        pacing: Pacing,
    ) -> None:
        self._start: Callable[..., subprocess.Popen[Any]] = partial(
            subprocess.Popen, arguments, cwd=folder, env=env, bufsize=0
        )
        self._source: Iterator[Chunk] | None = stdin
        self._on_stderr, self._pacing = on_stderr, pacing
        self._task = context()
        self._changed = threading.Condition()
        self._to_child, self._from_child = _Queue(), _Queue()
        self._stopping = False
        self._status: int | None = None
        self._error: BaseException | None = None
        self._moves = self._moves_seen = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            pipe = subprocess.PIPE
            quiet = subprocess.DEVNULL
            self._guard = subprocess.Popen(
                _GUARD, stdin=pipe, stdout=quiet, stderr=quiet, bufsize=0, process_group=0
            )
            stack.callback(self._kill)
            self.feeder = feeder = Feeder(self._pacing)
            stack.callback(feeder.close)
            stack.callback(feeder.pipe.close)
            self._child = self._start(
                stdin=feeder.childs_end, stdout=pipe, stderr=pipe, process_group=self._guard.pid
            )
            stack.pop_all()
        self._serve(self._write_stdin, feeder.pipe)
        self._serve(self._read_stdout, self._child.stdout)
        self._stderr_reader = self._serve(self._read_stderr, self._child.stderr)
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._kill()
        self.feeder.close()
        self._child.kill()  # it may have left the group
        self._child.wait()

    def read(self, size: int) -> bytes:
        """The next `size` bytes of stdout, and fewer only at its end, whatever the timing."""
        pieces: list[Chunk] = []
        output = self._from_child
        while size:
            self._feed_until(lambda: output.closed or output.size >= min(size, _QUEUED))  # noqa: B023
            with self._changed:
                if not output.size:
                    break
                while size and output.size:
                    pieces.append(output.take(size))
                    size -= len(pieces[-1])
                self._changed.notify_all()
        return b"".join(pieces)

    def wait(self) -> int:
        """Wait for the exit status, once stdout has ended. A negative one is a signal."""
        self._feed_until(lambda: self._status is not None)
        # Consume any input that a successful child left unread, so that the counters include it.
        if self._status == 0 and self._source is not None:
            deque(self._source, maxlen=0)
        self._kill()
        self._drain_stderr()
        return self._child.returncode

    def _feed_until(self, ready: Callable[[], bool]) -> None:
        while True:
            with self._changed:
                if self._error:
                    raise self._error
                self._report_life()
                queue = self._to_child
                if self._source is None or queue.closed or queue.size >= _QUEUED:
                    if ready():
                        return
                    self._changed.wait(_POLL)
                    continue
                if queue.size >= _PIPE_SIZE and ready():
                    return
            chunk = next(self._source, None)
            with self._changed:
                if chunk is None:
                    self._source, queue.closed = None, True
                else:
                    queue.put(chunk)
                self._changed.notify_all()

    def _report_life(self) -> None:
        if self._moves_seen == self._moves:
            self._task.check()
        else:
            self._moves_seen = self._moves
            self._task.tick()

    def _drain_stderr(self) -> None:
        """Wait for the end of stderr, or for silence if a daemon still holds it open."""
        moves = None
        while self._stderr_reader.is_alive() and moves != self._moves:
            moves = self._moves
            self._stderr_reader.join(50 * _POLL)
            self._task.check()
        if self._error:
            raise self._error

    def _kill(self) -> None:
        if self._guard.returncode is None:
            try:
                self._guard.communicate(b"\n", timeout=10 * _POLL)
            except subprocess.TimeoutExpired:  # the group was stopped, as by reading the terminal
                os.killpg(self._guard.pid, signal.SIGKILL)
                self._guard.wait()

    def _serve(self, work: Callable[[IO[bytes]], None], pipe: IO[bytes] | None) -> threading.Thread:
        assert pipe is not None
        with suppress(AttributeError, OSError):  # not Linux, or over the user's limit on pipe sizes
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)

        def run() -> None:
            try:
                with pipe:
                    work(pipe)
            except BaseException as error:
                self._error = error
            with self._changed:
                self._changed.notify_all()

        in_task = partial(copy_context().run, run)  # so that stderr reaches an inline attempt's log
        thread = threading.Thread(target=in_task, name=work.__name__, daemon=True)
        thread.start()
        return thread

    def _write_stdin(self, _: IO[bytes]) -> None:
        queue = self._to_child
        while True:
            with self._changed:
                self._changed.wait_for(lambda: queue.size or queue.closed or self._stopping)
                if self._stopping or not queue.size:
                    return
                piece = queue.take(_PIPE_SIZE)
                if queue.size < _QUEUED // 2:
                    self._changed.notify_all()
            try:
                while piece:
                    piece = piece[self.feeder.write(piece) :]
                    self._moves += 1
            except BrokenPipeError:  # the child has ended, and left the rest unread
                return

    def _read_stdout(self, pipe: IO[bytes]) -> None:
        queue = self._from_child
        for piece in self._pieces(pipe):
            with self._changed:
                queue.put(piece)
                if queue.size >= _PIPE_SIZE:
                    self._changed.notify_all()
                self._changed.wait_for(lambda: queue.size < _QUEUED or self._stopping)
        with self._changed:
            queue.closed = True
            self._changed.notify_all()
        self._status = self._child.wait()

    def _read_stderr(self, pipe: IO[bytes]) -> None:
        for piece in self._pieces(pipe):
            self._on_stderr(piece)
        self._on_stderr(b"")

    def _pieces(self, pipe: IO[bytes]) -> Iterator[bytes]:
        while not self._stopping and (piece := pipe.read(_PIPE_SIZE)):
            self._moves += 1
            yield piece
            if len(piece) < _SMALL_TRANSFER:
                time.sleep(_PAUSE)


class _Queue:
    """A queue of bytes between two threads. The caller must hold the lock."""

    def __init__(self) -> None:
        self._chunks: deque[memoryview] = deque()
        self.size = 0
        self.closed = False

    def put(self, chunk: Chunk) -> None:
        if len(chunk):
            self._chunks.append(memoryview(chunk))
            self.size += len(chunk)

    def take(self, most: int) -> memoryview:
        chunk = self._chunks.popleft()
        if len(chunk) > most:
            self._chunks.appendleft(chunk[most:])
        self.size -= min(most, len(chunk))
        return chunk[:most]
