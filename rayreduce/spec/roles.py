"""The forms that a mapper, a combiner or a reducer can take, besides a function of records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rayreduce.formats.protocols import InputFormat
from rayreduce.records.batch import Batch
from rayreduce.records.grouping import Groups
from rayreduce.records.words import Rows

_Role = TypeVar("_Role", bound=Callable[..., Any])


class Transform(ABC):
    """The one shape that every role has inside a task: batches in, batches out.

    A mapper's transform is called once per map, and a reducer's once per reduce. A combiner's is
    called for each spill. The last two receive records in key order, and a key's records may
    continue in the next batch. Each attempt has a fresh copy.
    """

    columnar = True
    """Whether it reads a batch's Arrow columns, rather than its Python objects."""

    def cast(self, role: str, input_format: InputFormat | None) -> None:  # noqa: B027
        """Learn its role ("mapper", "combiner" or "reducer") and, as a mapper, its format."""

    def group_sizes(self, batch: Groups) -> Rows:
        """How many records each of a reducer's groups has, where a value may stand for several."""
        return batch.sizes

    @abstractmethod
    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]: ...


def batch(role: _Role) -> _Role:
    """Mark a function or a class as taking and giving `pyarrow.RecordBatch`, not records."""
    role.takes_batches = True  # type: ignore[attr-defined]
    return role


def takes_batches(role: object) -> bool:
    """Whether `role`, its `__call__`, or the function of a partial was marked with `batch`."""
    marked = (role, type(role).__call__, getattr(role, "func", None))
    return any(getattr(each, "takes_batches", False) is True for each in marked)
