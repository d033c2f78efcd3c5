"""A TaskTracker's end of its link with the JobTracker.

The JobTracker always has a call waiting here. The call brings instructions, and returns with
reports as soon as one is urgent. So an attempt's end and the next one's launch cost one call
between them, and all heartbeats of a node travel together.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from rayreduce.runtime.clock import now
from rayreduce.runtime.messages import Instruction, Printed, Report, Share
from rayreduce.scheduler.events import AttemptProgressed, AttemptStarted
from rayreduce.scheduler.status import AttemptId
from rayreduce.sizes import MiB

_MOST_PRINTED = 16 * MiB  # the most output buffered for a JobTracker that has stopped calling


class Replaced(Exception):
    """Another JobTracker has attached since."""


class Mailbox:
    def __init__(
        self,
        token: str,
        obey: Callable[[Instruction | Share], None],
        longest_silence: Callable[[], float],
    ) -> None:
        self.token = token
        self.last_call = now()
        self._obey, self._longest_silence = obey, longest_silence
        self._reports: list[Report] = []
        self._progress: dict[AttemptId, AttemptProgressed] = {}
        self._printed = 0
        self._turns: dict[int, asyncio.Event] = {}
        self._next = 0
        self._is_urgent = False
        self._waiting = asyncio.Event()  # set to make the waiting call return

    def post(self, report: Report) -> None:
        if isinstance(report, AttemptProgressed):
            self._progress[report.attempt] = report
        elif isinstance(report, AttemptStarted):
            self._reports.append(report)
        elif isinstance(report, Printed):
            self._printed += len(report.text)
            if report.text and self._printed < _MOST_PRINTED:
                self._reports.append(report)
            if self._printed > _MOST_PRINTED // 16:
                self._hurry()
        else:
            attempt = getattr(report, "attempt", None)
            if attempt in self._progress:  # it has the attempt's last status
                self._reports.append(self._progress.pop(attempt))
            self._reports.append(report)
            self._hurry()

    async def exchange(
        self, number: int, instructions: Sequence[Instruction | Share], seconds: float
    ) -> list[Report]:
        """Carry out the instructions, and then wait up to `seconds` for reports to return.

        Ray may deliver calls out of order, so they are numbered and run in that order.
        """
        self.last_call = now()
        if number != self._next:
            self._waiting.set()
            await self._turns.setdefault(number, asyncio.Event()).wait()
            del self._turns[number]
        self._waiting = asyncio.Event()
        for instruction in instructions:
            self._obey(instruction)
        if not (self._is_urgent or self._turns):
            with suppress(TimeoutError):
                async with asyncio.timeout(min(seconds, self._longest_silence())):
                    await self._waiting.wait()
        reports = [*self._reports, *self._progress.values()]
        self._reports, self._progress, self._printed, self._is_urgent = [], {}, 0, False
        self._next += 1
        if turn := self._turns.get(self._next):
            turn.set()
        return reports

    def _hurry(self) -> None:
        self._is_urgent = True
        self._waiting.set()
