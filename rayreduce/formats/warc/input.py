"""Reading WARC files, and Common Crawl's WET and WAT files, which are WARC too."""

from collections.abc import Iterable, Iterator, Sequence
from io import BufferedReader
from typing import Any, BinaryIO

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.files import BATCH_BYTES, MAX_RECORD_SIZE, FileInputFormat, FileSplit
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.streams import BUFFER, open_stored, tick
from rayreduce.formats.warc.framing import frames, read_block
from rayreduce.formats.warc.records import ROW, Parser, Unreadable, check_digest
from rayreduce.records.batch import Batch

TYPES = (
    *("warcinfo", "response", "resource", "request"),
    *("metadata", "revisit", "conversion", "continuation"),
)


class WarcInput(FileInputFormat):
    """Reads web archives. The key is `None` and the value is a dict for each WARC record.

    `types` keeps only the records of those WARC-Types. `decode` undoes an HTTP body's chunking and
    compression. With `check_digests`, a record that does not match its digest is a bad record.
    """

    splittable = True
    _content = "WARC"

    def __init__(
        self,
        types: Iterable[str] | str | None = None,
        *,
        decode: bool = True,
        check_digests: bool = True,
        max_record_size: int | str = MAX_RECORD_SIZE,
    ) -> None:
        super().__init__(max_record_size=max_record_size)
        is_several = isinstance(types, Iterable) and not isinstance(types, str)
        self.types = None if types is None else tuple(types) if is_several else (types,)
        if self.types is not None and not (self.types and all(e in TYPES for e in self.types)):
            raise RayReduceError(f"types must be some of {', '.join(TYPES)}, not {types!r}.")
        self.decode, self.check_digests = decode, check_digests
        self._parser()

    def _parser(self) -> Parser:
        return Parser(self.decode, self.max_record_size)

    def column_types(self, whole: FileSplit) -> pa.Schema:
        return ROW

    def _cut_points(self, whole: FileSplit, size: int) -> Sequence[int]:
        """Walk the records by their lengths, since a page may contain what looks like a header."""
        points, last = [0], whole.length - size // 10
        stream = open_stored(whole.file or whole.source, self._fetched(whole))
        with BufferedReader(stream, BUFFER) as file:
            for frame in frames(file, whole.source, last):
                tick()
                if frame.offset - points[-1] >= size:
                    points.append(frame.offset)
                if points[-1] + size >= last:
                    break
        return points

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        parser, size, bad = self._parser(), 0, None
        rows: list[dict[str, Any]] = []
        offsets: list[int] = []
        if split.start:
            file.seek(split.start)
        for frame in frames(file, split.source, float("inf") if split.is_whole else split.end):
            headers = parser.headers(frame.head)
            if self.types and headers.get("warc-type") not in self.types:
                tick()
                continue
            block = read_block(file, frame, split.source, self.max_record_size)
            try:
                if self.check_digests:
                    check_digest(headers, block)
                rows.append(parser.row(headers, block))
            except Unreadable as error:
                bad = BadRecord(frame.offset, str(error), frame.head + block)
            else:
                offsets.append(frame.offset)
                size += len(frame.head) + max(len(block), len(rows[-1]["content"]))
            if rows and (bad or size >= BATCH_BYTES):
                yield Batch.of([None] * len(rows), rows, offsets)
                rows, offsets, size = [], [], 0
            if bad:
                yield bad
                bad = None
        if rows:
            yield Batch.of([None] * len(rows), rows, offsets)

    def batch_reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        return self._read_each(split, self._tables)

    def _tables(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        for item in self.read(file, split):
            if isinstance(item, Batch):
                rows = pa.RecordBatch.from_pylist(item.objects()[1], ROW)
                item = Batch.of_table(rows, item.offsets)
            yield item
