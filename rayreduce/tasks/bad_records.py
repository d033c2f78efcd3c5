"""The records that a map skips."""

from typing import Any

from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError, brief
from rayreduce.masking.shortening import beginning
from rayreduce.spec.job import BAD_RECORDS
from rayreduce.tasks.collector import snapshot
from rayreduce.tasks.describing import position
from rayreduce.tasks.failures import blames_record

_SAMPLES = 10
_CONTAINERS = frozenset({dict, list})


def as_read(record: Any) -> Any:
    """Copy a record as it was read, since a mapper may change a row before it fails on it."""
    if type(record) is dict:
        if _CONTAINERS.isdisjoint(map(type, record.values())):
            return record.copy()
        return {name: as_read(value) for name, value in record.items()}
    if type(record) is list:
        is_flat = _CONTAINERS.isdisjoint(map(type, record))
        return record.copy() if is_flat else list(map(as_read, record))
    return record


class BadRecords:
    """Counts the records that a map skips, and fails once there are more than `max_bad_records`.

    The scheduler checks the total over all maps, and any limit that is a fraction.
    """

    def __init__(self, limit: int | float, context: TaskContext) -> None:
        self._limit, self._context = limit, context
        self.allowed = bool(limit)
        self.count = 0
        self.samples: list[str] = []

    def excuses(self, error: Exception) -> bool:
        """Whether a record on which the mapper raised `error` may be skipped."""
        return self.allowed and blames_record(error)

    def skip(self, offset: int | None, reason: str, record: Any, key: Any = None) -> None:
        message = f"{position(self._context.input_file, offset)}: {reason}"
        if not self.allowed:
            raise RayReduceError(
                f"Bad record in {message}\nTo skip such records, set max_bad_records."
            )
        self.count += 1
        self._context.tick()
        self._keep(offset, reason, record, key)
        if len(self.samples) < _SAMPLES:
            self.samples.append(beginning(message, 2000).encode(errors="backslashreplace").decode())
        if isinstance(self._limit, int) and self.count > self._limit:
            raise RayReduceError(
                f"There are more bad records than max_bad_records={self._limit} allows. "
                "Fix them, or raise the limit. The first:\n  " + "\n  ".join(self.samples)
            )

    def _keep(self, offset: int | None, reason: str, record: Any, key: Any) -> None:
        reject = {
            "file": self._context.input_file,
            "offset": None if offset is None else int(offset),
            "reason": reason,
            "key": None if type(key) is int and key == offset else key,
            "record": record,
        }
        try:
            kept = snapshot(reject)
        except RayReduceError:  # a user's format may give records that will not pickle
            kept = snapshot({**reject, "key": brief(key), "record": brief(record)})
        self._context.outputs.add(BAD_RECORDS, (None, kept))
