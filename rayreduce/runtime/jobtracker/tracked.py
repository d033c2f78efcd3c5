"""The JobTracker's side of one running job."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ray

from rayreduce.local_ray import INLINE_OBJECT_BYTES
from rayreduce.runtime.clock import now
from rayreduce.runtime.record import JobRecord
from rayreduce.runtime.request import JobRequest
from rayreduce.runtime.shuffle import Shuffle
from rayreduce.scheduler.status import AttemptId


@dataclass(eq=False)
class TrackedJob:
    request: JobRequest
    record: JobRecord
    shuffle: Shuffle = field(default_factory=Shuffle)
    prefetched: Counter[str] = field(default_factory=Counter)
    """Bytes sent ahead to each node."""
    sharing: set[str] = field(default_factory=set)
    """The nodes that are known to share its paths."""
    news: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it prints or ends."""
    began: float = field(default_factory=now)
    pinned: float = 0

    @property
    def runtime_env(self) -> dict[str, Any]:
        return self.request.submission.runtime_env or {}

    @cached_property
    def package(self) -> Any:
        """A large one goes to each node once, through the object store."""
        package = self.request.submission.package
        return ray.put(package) if len(package) > INLINE_OBJECT_BYTES // 2 else package

    def printed(self, attempt: AttemptId, text: str) -> None:
        if text:
            self.record.printed(attempt, text)
            self.news.set()
