"""Sorted records, seen as the groups that share a key."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, filterfalse
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.records.arrays import take
from rayreduce.records.batch import Batch
from rayreduce.records.columns import is_bytes, python_slices, to_python
from rayreduce.records.mixtures import concat, holds_mixture
from rayreduce.records.words import Rows


class Groups(Batch):
    """A batch in which equal keys are adjacent. Its columns are gathered only when asked for."""

    def __init__(self, source: Batch, rows: Rows, firsts: np.ndarray) -> None:
        """`firsts` says for each of `rows` whether it begins a group."""
        self._source, self._rows = source, rows
        self.offsets, self.key_type = None, source.keys.type
        self.starts = np.flatnonzero(np.append(True, firsts[1:]))
        """Where each group begins. The first is always 0."""
        self.continues = not firsts[0]
        """Whether the first group began in the batch before."""

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def keys(self) -> pa.Array:
        return take(self._source.keys, self._rows)

    @cached_property
    def values(self) -> pa.Array:
        return take(self._source.values, self._rows)

    def unmixed(self) -> Batch:
        is_mixed = holds_mixture(self.key_type) or holds_mixture(self._source.values.type)
        return super().unmixed() if is_mixed else self

    @cached_property
    def sizes(self) -> Rows:
        return np.diff(self.starts, append=len(self))

    def group_keys(self, groups: Any = slice(None)) -> pa.Array:
        """The first key of each group, or of the chosen ones."""
        return take(self._source.keys, self._rows[self.starts[groups]])


def key_values(
    batches: Iterator[Groups], watch: Callable[[Iterator[Any]], None]
) -> Iterator[tuple[list[Any], Iterator[Iterator[Any]]]]:
    """Some keys at a time, and for each key an iterator over its values.

    A group that spans batches streams, so its values must be read before asking for more keys.
    `watch` is called with each iterator over a list of values, just before that is read.
    """

    def watched(lists: Iterator[list[Any]]) -> Iterator[Iterator[Any]]:
        return filterfalse(watch, map(iter, lists))  # `watch` returns None, so all pass

    for batch, rest in with_rest_of_last_group(batches):
        begun = int(batch.continues)
        *keys, last_key = to_python(batch.group_keys(slice(begun, None)))
        starts = batch.starts[begun:].tolist()
        yield keys, watched(python_slices(batch.values[: starts[-1]], starts))
        last = chain([to_python(batch.values[starts[-1] :])], map(to_python, rest))
        yield [last_key], iter([chain.from_iterable(watched(last))])


def with_rest_of_last_group(
    batches: Iterator[Groups],
) -> Iterator[tuple[Groups, Iterator[pa.Array]]]:
    """Each batch in which a group begins, and the values that its last group has in later ones.

    Those are gone once the next batch is asked for. To read them then is an error.
    """
    ahead = next(batches, None)

    def rest_of_group() -> Iterator[pa.Array]:
        nonlocal ahead
        while (ahead := next(batches, None)) and ahead.continues:
            yield ahead.values[: ahead.sizes[0]]
            if len(ahead.starts) > 1:
                return

    while ahead:
        rest, skipped = rest_of_group(), list[int]()
        yield ahead, chain(rest, _refuse_if_any(skipped))
        skipped += filter(None, map(len, rest))


def _refuse_if_any(skipped: list[int]) -> Iterator[pa.Array]:
    if skipped:
        raise RayReduceError(
            "The reducer read a key's values after its call for that key had ended, and some were "
            "gone by then. To keep them for later, keep list(values)."
        )
    yield from ()


def with_first_keys(batches: Iterator[Groups]) -> Iterator[Groups]:
    """The same groups, where every record has its group's first key: 1, 1.0 and True are equal."""
    carried = pa.nulls(0)
    for batch in batches:
        mixed = batch.continues and carried.type != batch.key_type
        if mixed or not (is_bytes(batch.key_type) or batch.key_type == pa.int64()):
            firsts = batch.group_keys()
            firsts = concat([carried, firsts[1:]]) if batch.continues else firsts
            batch.keys = take(firsts, np.repeat(np.arange(len(firsts)), batch.sizes))
        carried = batch.keys[-1:]
        yield batch


def whole_groups(batches: Iterator[Groups]) -> Iterator[Batch]:
    """The same records, cut only between groups. A group is held in memory, however large."""
    held: list[Batch] = []
    for batch in batches:
        if batch.continues and len(batch.starts) == 1:
            held.append(batch.slice(0, len(batch)))
            continue
        last = int(batch.starts[-1])
        if last:
            held.append(batch.slice(0, last))
        if held:
            yield concat_batches(held)
        held = [batch.slice(last, len(batch))]
    if held:
        yield concat_batches(held)


def concat_batches(batches: list[Batch]) -> Batch:
    return Batch(concat([b.keys for b in batches]), concat([b.values for b in batches]))


def joined(batches: list[Batch]) -> Batch:
    """As `concat_batches`, but a single batch is returned uncopied."""
    return batches[0] if len(batches) == 1 else concat_batches(batches)
