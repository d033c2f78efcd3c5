"""The process that joins a cluster for the server, and makes the server's calls there.

Ray kills a driver whose cluster has gone, so the server itself must never connect to Ray.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from rayreduce.api.client import Client
from rayreduce.errors import RayReduceError

_START = """
import sys
sys.path[:] = sys.argv[2:]
from rayreduce.web.reader import serve
serve(int(sys.argv[1]))
"""


class NoAnswer(RayReduceError):
    """A call to the cluster got no answer. A later one may."""


class ClusterLost(NoAnswer):
    """The cluster has stopped answering, or the reader process has ended."""


class Reader:
    """The server's handle on a reader process. Any number of threads may call it at once."""

    def __init__(self, address: str) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                env=os.environ | {"RAY_ADDRESS": address},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # only the server gets Ctrl-C, and its exit closes the pipe
            )
        self._ended = f"The connection to the cluster at {address} was lost."
        self._lock = threading.Lock()
        self._numbers = count()
        self._waiting: dict[int, Future[Any]] = {}
        threading.Thread(target=self._listen, name="reader", daemon=True).start()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Call `function(client, *args)` in the reader, which must be able to import it."""
        answer: Future[Any] = Future()
        with self._lock:
            if self._pipe.closed:
                answer.set_exception(ClusterLost(self._ended))
                return answer
            number = next(self._numbers)
            self._waiting[number] = answer
            with suppress(OSError):  # the reader has exited, and `_listen` will fail the call
                self._pipe.send((number, function, args))
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _listen(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    number, value, error = pickle.loads(self._pipe.recv_bytes())
                    answer = self._waiting.pop(number)
                    if error:
                        answer.set_exception(error)
                    else:
                        answer.set_result(value)
        finally:
            with self._lock:
                self._pipe.close()
            for answer in self._waiting.values():
                answer.set_exception(ClusterLost(self._ended))


def serve(descriptor: int) -> None:
    """The reader's main loop. Each call has a thread, so that a slow one delays no other."""
    pipe, lock = Connection(descriptor), threading.Lock()
    os.set_inheritable(descriptor, False)

    def answer(number: int, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        reply = _reply(number, function, args)
        with lock, suppress(OSError):
            pipe.send_bytes(reply)

    with suppress(EOFError, OSError):
        while True:
            threading.Thread(target=answer, args=pipe.recv(), daemon=True).start()
    os._exit(0)  # Ray's exit hooks would wait for a cluster that has gone


def _reply(number: int, function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Make the call, and pickle its number, value and error. Any failure becomes the error."""
    try:
        try:
            return pickle.dumps((number, function(Client(), *args), None))
        except RayReduceError as error:
            return pickle.dumps((number, None, error))
    except Exception as error:  # sent as text: the server may be unable to unpickle Ray's errors
        failure = RayReduceError(f"The cluster gave no answer: {error!r}")
        return pickle.dumps((number, None, failure))
