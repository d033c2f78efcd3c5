"""Causes, the shares of a job's time that they took, and the findings about them."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

NOTICEABLE = 1.0  # seconds


class Cause(StrEnum):
    WAITING = "waiting for slots"
    STARTING = "starting slots"
    PLANNING = "planning"
    LONG_TASK = "one long task"
    SLOW_NODE = "a slow node"
    SKEW = "skew"
    IDLE = "idle cores"
    RETRIES = "retries"
    READING = "reading"
    CODE = "your code"
    SORTING = "sorting"
    SHUFFLE = "the shuffle"
    WRITING = "writing"
    OVERHEAD = "task overhead"
    UNFINISHED = "unfinished tasks"
    COMMIT = "the commit"
    OTHER = "other"


class _Words(NamedTuple):
    fact: str
    advice: str


class Finding(_Words):
    """It unpacks as `fact, advice`, and has two more attributes."""

    seconds: float
    """The most that following the advice would save."""
    cause: str
    """The cause's name in `time_account`."""

    def __new__(cls, fact: str, advice: str, seconds: float = 0, cause: str = Cause.OTHER) -> Self:
        finding = super().__new__(cls, fact, advice)
        finding.seconds, finding.cause = seconds, str(cause)
        return finding

    def _asdict(self) -> dict[str, Any]:
        return {"fact": self.fact, "advice": self.advice, **vars(self)}

    def __repr__(self) -> str:
        return f"Finding(fact={self.fact!r}, advice={self.advice!r}, seconds={self.seconds:.1f})"


@dataclass(frozen=True)
class Share:
    """The wall time that one cause took in one wave, which is a stage's tasks of one kind."""

    cause: Cause
    seconds: float
    words: tuple[str, str] | None = None
    """A fact and advice, or None if this time is normal."""
    saving: float | None = None
    """The seconds that a fix could save, or None for all of them."""
    least_seconds: float = NOTICEABLE
    least_share: float = 0.2
    stage: int = 0

    @property
    def savable(self) -> float:
        return self.seconds if self.saving is None else self.saving

    @property
    def finding(self) -> Finding | None:
        return Finding(*self.words, self.savable, self.cause) if self.words else None

    def matters(self, whole: float) -> bool:
        return self.savable >= max(self.least_seconds, self.least_share * whole)
