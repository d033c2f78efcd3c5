"""The JobTracker's end of its link with one TaskTracker. `tasktracker.mailbox` is the other."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, Protocol

from rayreduce.runtime.messages import Instruction, Reply, Report, Sent, Share

Call = Callable[..., Awaitable[Any]]
"""Calls a TaskTracker's method, given its name and arguments."""


class Listener(Protocol):
    token: str

    def hear(self, link: "Link", report: Report) -> None: ...
    def lose(self, link: "Link", why: str) -> None: ...
    def seconds_between_reports(self) -> float: ...


class Link:
    def __init__(self, name: str, node: str, connect: Awaitable[Call], listener: Listener) -> None:
        self.name, self.node = name, node
        self.sent = Sent()
        """What has been sent for each job. A job is in it while it is open on the node."""
        self.has_answered = self.is_idle = False
        self.devices: dict[str, float] = {}
        """The GPUs and custom resources that the node's slots hold in Ray."""
        self.share: Share | None = None
        """The last `Share` that was sent."""
        self.silence = 0.0
        """Seconds since an answer was due, as counted by `TaskTrackers.patrol`."""
        self._listener = listener
        self._outbox: list[Instruction | Share] = []
        self._wake = asyncio.Event()
        self._task = asyncio.create_task(self._run(connect))

    @property
    def is_closed(self) -> bool:
        return self._task.done()

    def send(self, instruction: Instruction | Share) -> None:
        """Once the link is closed, this does nothing."""
        if not self.is_closed:
            self._outbox.append(instruction)
            self.is_idle = False
            self._wake.set()

    def close(self) -> None:
        self._task.cancel()

    async def _run(self, connect: Awaitable[Call]) -> None:
        replies: deque[asyncio.Future[Reply]] = deque()
        try:
            await self._exchange(await connect, replies)
        except Exception as error:
            self._listener.lose(self, str(error).strip() or type(error).__name__)
        finally:
            for reply in replies:  # asyncio logs an exception that nobody has retrieved
                reply.add_done_callback(lambda late: late.cancelled() or late.exception())

    async def _exchange(self, call: Call, replies: deque[asyncio.Future[Reply]]) -> None:
        numbers, listener = count(), self._listener
        while True:
            if self._outbox or not replies:  # a new call makes the one before it return
                instructions, self._outbox = self._outbox, []
                seconds = listener.seconds_between_reports()
                if not replies:
                    self.silence = -seconds
                reply = call("exchange", listener.token, next(numbers), instructions, seconds)
                replies.append(asyncio.ensure_future(reply))
                replies[-1].add_done_callback(lambda _: self._wake.set())
            await self._wake.wait()
            self._wake.clear()
            while replies and replies[0].done():
                reports, is_idle, self.devices = replies.popleft().result()
                self.has_answered, self.silence = True, -listener.seconds_between_reports()
                self.is_idle = is_idle and not (replies or self._outbox)
                for report in reports:
                    listener.hear(self, report)
