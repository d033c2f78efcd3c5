"""Finds jobs, for `job list` and for the Jobs page."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from math import inf
from typing import get_args

from rayreduce.errors import RayReduceError, brief
from rayreduce.history import wording
from rayreduce.scheduler.status import JobState, JobStatus

STATES: tuple[str, ...] = get_args(JobState)

_AGE = re.compile(r"(\d{1,9})([smhdw])", re.ASCII)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DAYS_AGO = {"today": 0, "yesterday": 1}


@dataclass(frozen=True)
class Search:
    """Filters as typed. A job must match them all. Text matches as a substring, ignoring case."""

    words: str = ""
    """Each word must be in the id, a name, the state, a location or the start time."""
    name: str = ""
    """The name of the job or of a stage."""
    state: str = ""
    input: str = ""
    output: str = ""
    since: str = ""
    until: str = ""
    """`since` and `until` bound the start time. A date includes the whole day."""

    def among(self, jobs: Iterable[JobStatus]) -> list[JobStatus]:
        if self.state and self.state not in STATES:
            raise RayReduceError(f"The state is one of {', '.join(STATES)}: {brief(self.state)}.")
        earliest = _period(self.since)[0] if self.since else -inf
        latest = _period(self.until)[1] if self.until else inf
        return [job for job in jobs if earliest <= job.start_time < latest and self._matches(job)]

    def _matches(self, job: JobStatus) -> bool:
        names = [job.name, *(stage.name for stage in job.stages)]
        if not (
            self.state in ("", job.state)
            and _is_in(self.name, names)
            and _is_in(self.input.rstrip("/"), job.inputs)
            and _is_in(self.output.rstrip("/"), [job.output])
        ):
            return False
        texts = [job.id, *names, job.state, *job.inputs, job.output, wording.clock(job.start_time)]
        return all(_is_in(word.rstrip("/"), texts) for word in self.words.split())


def _is_in(part: str, texts: Iterable[str]) -> bool:
    return not part or part.strip().casefold() in "\n".join(texts).casefold()


def _period(text: str) -> tuple[float, float]:
    """The start and end of the period that `text` names, in local time. Only a day has length."""
    text = text.strip()
    if age := _AGE.fullmatch(text):
        moment = time.time() - int(age[1]) * _SECONDS[age[2]]
        return moment, moment
    try:
        if day := _day(text):
            midnight = datetime(day.year, day.month, day.day)
            return midnight.timestamp(), (midnight + timedelta(days=1)).timestamp()
        moment = datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise RayReduceError(
            f"{brief(text)} is not a time. Write a day such as 2027-01-31, today or yesterday, "
            "a moment such as '2027-01-31 14:30', or an age such as 30m, 12h or 7d."
        ) from None
    return moment, moment


def _day(text: str) -> date | None:
    if text in _DAYS_AGO:
        return date.today() - timedelta(days=_DAYS_AGO[text])
    try:
        return date.fromisoformat(text)
    except ValueError:
        return None
