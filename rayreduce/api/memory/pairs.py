"""Python objects as an input: `rr.Pairs`, and what `job.apply` reads."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import islice, pairwise
from typing import Any

from rayreduce.api.memory.pieces import MemoryInput, RowSplit, fetch, spooled
from rayreduce.errors import RayReduceError, brief
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB
from rayreduce.spec import snapshot
from rayreduce.tasks.batches.forms import as_table_if_rows
from rayreduce.tasks.collector import is_plain

_PIECE = MiB
_REHEARSED_SPLITS = 3  # enough to catch code that assumes it sees the whole input


class Pairs:
    """`(key, value)` pairs in memory, as a job's input.

    The iterable is read once, when this object is made. Any number of jobs can then use it.
    """

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self.format = PairsInput(pairs)


class PairsInput(MemoryInput):
    kind = "pairs"
    _api_name = "rr.Pairs"
    _first_count = 16  # pairs in the first piece. Each piece's bytes decide the next one's count

    def __init__(self, pairs: Iterable[Any]) -> None:
        if isinstance(pairs, Mapping) or not isinstance(pairs, Iterable):
            raise self._not_a_pair(pairs)
        self._code: list[list[Any]] = []
        """The classes and functions in each piece, which travel with the job's code."""
        checked = self._checked(pairs, copy=not isinstance(pairs, Collection))
        pieces = spooled(self._blocks(checked))
        super().__init__(
            [
                piece._replace(content=(piece.content, code))
                for piece, code in zip(pieces, self._code, strict=True)
            ]
        )

    def _checked(self, pairs: Iterable[Any], *, copy: bool) -> Iterator[Any]:
        """Check each pair. With `copy`, copy it too: a generator may change what it yielded."""
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise self._not_a_pair(pair)
            yield _copied(*pair) if copy and not is_plain(pair) else pair

    def _not_a_pair(self, what: object) -> RayReduceError:
        return RayReduceError(
            f"{self._api_name} takes (key, value) pairs, not {brief(what)}. "
            "For lines of text, pass enumerate(lines), and for a dict, its items()."
        )

    def _blocks(self, pairs: Iterator[Any]) -> Iterator[tuple[Any, int]]:
        count = self._first_count
        while some := list(islice(pairs, count)):
            try:
                data, code = snapshot.dumps(tuple(zip(*some, strict=True)))
            except Exception as error:
                raise _not_copied(error) from None
            self._code.append(code)
            yield data, len(some)
            count = max(min(len(some) * _PIECE // len(data), 8 * len(some)), 1)

    def reader(self, split: RowSplit) -> Iterator[Batch]:
        for (name, code), part, offsets in self._parts(split):
            keys, values = snapshot.loads(fetch(name), code)
            yield Batch.of(keys[part], values[part], offsets)

    def batch_reader(self, split: RowSplit) -> Iterator[Batch]:
        """Present `(None, dict)` pairs as table rows, as the table formats do."""
        return map(as_table_if_rows, self.reader(split))


class RehearsedPairs(PairsInput):
    """The input of `job.apply`: three splits, of one batch each."""

    _api_name = "apply()"
    _first_count = sys.maxsize

    def find(self, source: str) -> list[RowSplit]:
        count = int(self._first_rows[-1])
        cuts = sorted({count * n // _REHEARSED_SPLITS for n in range(_REHEARSED_SPLITS + 1)})
        return [RowSplit(source, start, stop, stop - start) for start, stop in pairwise(cuts)]

    def cut(self, whole: RowSplit, size: int) -> list[RowSplit]:
        return [whole]


def _copied(key: Any, value: Any) -> tuple[Any, Any]:
    if type(value) is dict and is_plain((key, *value.values())):
        return key, dict(value)
    try:
        return deepcopy((key, value))
    except TypeError as error:
        raise _not_copied(error) from None


def _not_copied(error: BaseException) -> RayReduceError:
    return RayReduceError(f"The pairs cannot be copied to the job's tasks: {error}.")
