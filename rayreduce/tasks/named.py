"""Named outputs: `rr.output(name)`, and what an attempt holds for each."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rayreduce.context import CallScope, TaskContext, running_call, running_task
from rayreduce.errors import OutputMisused, brief
from rayreduce.formats.protocols import OutputFormat, RecordWriter
from rayreduce.records.batch import Batch
from rayreduce.records.keys import checked_key
from rayreduce.records.merging import batch_bytes
from rayreduce.records.weights import bounded, weight
from rayreduce.spec.job import BAD_RECORDS
from rayreduce.tasks.batches.forms import from_result
from rayreduce.tasks.collector import Collector, snapshot

_PAIR_BYTES = 150  # what a pair takes as Python objects, besides its content
_ROLE = "named output"

Item = Batch | tuple[Any, Any]


class OutputWriter:
    """Writes records to one named output. Get it from `rr.output(name)`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def write(self, key: Any, value: Any) -> None:
        """Add a record, as a `yield` does to the main output."""
        self._outputs().write(self._name, (checked_key(key), snapshot(value)))

    def write_batch(self, batch: Any) -> None:
        """Add a table or a DataFrame, in any form that an `@rr.batch` function may return."""
        outputs = self._outputs()
        for each in from_result(batch, _ROLE):
            outputs.write(self._name, each)

    def _outputs(self) -> "NamedOutputs":
        if (task := running_task()) is None or task.outputs is None:
            raise OutputMisused("Only a mapper or a reducer can write to rr.output().")
        outputs: NamedOutputs = task.outputs
        if self._name not in outputs.formats or self._name == BAD_RECORDS:
            names = ", ".join(name for name in outputs.formats if name != BAD_RECORDS)
            raise OutputMisused(
                f"The job has no output called {brief(self._name)}. "
                + (f"It has: {names}." if names else "Give it outputs={name: format}.")
            )
        if task.is_in("combiner") and running_call() is None:
            raise OutputMisused(
                "A combiner cannot write to rr.output(), because it may run any number of times."
            )
        return outputs


def output(name: str) -> OutputWriter:
    """Return the writer of one of the job's named `outputs`. Use it in a mapper or a reducer."""
    return OutputWriter(name)


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Name an output in the errors of the code inside."""
    try:
        yield
    except Exception as error:
        error.add_note(f"It happened in the output {name}.")
        raise


class NamedOutputs:
    """An attempt's named outputs. Records go in input order, and skipped calls write none."""

    def __init__(
        self,
        formats: Mapping[str, OutputFormat],
        open: Callable[[str], RecordWriter],
        context: TaskContext,
    ) -> None:
        self.formats, self._open, self._context = formats, open, context
        self._room = batch_bytes(context.memory)
        self._pairs: dict[str, list[tuple[Any, Any]]] = {}
        self._bytes = 0
        self._writers: dict[str, RecordWriter] = {}
        self._held: list[tuple[str, Item]] | None = None
        self._lock = threading.RLock()
        self._failure: BaseException | None = None
        """The first write error. `finish` raises it, even if the user's code caught it."""

    def write(self, name: str, item: Item) -> None:
        if call := running_call():
            with self._lock:
                if call.writes is None:
                    call.writes = deque()
                call.writes.append((name, item))
            call.steps += 1
        elif (held := self._held) is not None:
            held.append((name, item))
            self._context.tick()
        else:
            self.add(name, item)

    @contextmanager
    def on_success(self) -> Iterator[None]:
        """Drop what the code inside writes, if it raises."""
        self.hold()
        try:
            yield
        except BaseException:
            self.release(keep=False)
            raise
        self.release(keep=True)

    def hold(self) -> None:
        self._held = []

    def release(self, *, keep: bool) -> None:
        held, self._held = self._held, None
        for name, item in held if held and keep else ():
            self.add(name, item)

    def take_from(self, call: CallScope) -> None:
        """Write what a concurrent call has buffered, now that all earlier calls are done."""
        while call.writes:
            self.add(*call.writes.popleft())

    def add(self, name: str, item: Item) -> None:
        with self._lock:
            self._context.tick()
            if isinstance(item, Batch):
                self._flush(name, item)
                return
            self._pairs.setdefault(name, []).append(item)
            self._bytes += weight(item) + _PAIR_BYTES
            if self._bytes >= self._room:
                self._flush_all()

    def _flush_all(self) -> None:
        self._bytes = 0
        for name in list(self._pairs):
            self._flush(name)

    def _flush(self, name: str, *more: Batch) -> None:
        pairs = iter(self._pairs.pop(name, ()))
        try:
            with blamed_on(name):
                if name not in self._writers:
                    self._writers[name] = self._open(name)
                for batch in (*Collector(_ROLE, self._room).batches(pairs), *more):
                    for piece in bounded(batch, self._context.memory):
                        self._writers[name].write(piece.unmixed())
        except Exception as error:
            self._failure = self._failure or error
            raise

    def finish(self) -> None:
        with self._lock:
            if self._failure:
                raise self._failure
            self._flush_all()
            self.close()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
