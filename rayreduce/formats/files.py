"""What all formats of files share. A user's own format can start from these classes too."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, overload

import pyarrow as pa

from rayreduce.context import context
from rayreduce.errors import RayReduceError
from rayreduce.formats.compression import EXTENSIONS, codec_named, codec_of
from rayreduce.formats.protocols import BadRecord, InputFormat, OutputFormat, RecordWriter
from rayreduce.formats.streams import create_file, open_file
from rayreduce.fs.listing import Entry, list_files
from rayreduce.fs.locations import BlockLocation, block_locations, block_locations_of
from rayreduce.fs.uris import join
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB, format_size, parse_size

BATCH_BYTES = MiB  # small enough for the cache, large enough to hide the cost of a call
MAX_RECORD_SIZE = 256 * MiB
MAX_NESTING = 200  # pickling a record takes a few of Python's 1,000 stack frames for each level

Records = Iterator[Batch | tuple[Any, Any] | BadRecord]
Directory = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class FileSplit:
    """A range of a file's bytes. It owns the records that start in it."""

    source: str
    start: int
    length: int
    hosts: tuple[str, ...] = ()
    block_size: int | None = None
    """Of a whole file that spans several blocks: the natural size of its pieces."""
    is_whole: bool = False

    @property
    def end(self) -> int:
        return self.start + self.length


class Pieces(Sequence[FileSplit]):
    """A file cut at the given offsets. A piece is made only when it is asked for."""

    def __init__(self, whole: FileSplit, starts: Sequence[int]) -> None:
        self._whole, self._starts = whole, starts
        self._blocks = block_locations(whole.source) if whole.hosts else ()

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> FileSplit: ...
    @overload
    def __getitem__(self, index: slice) -> list[FileSplit]: ...
    def __getitem__(self, index: int | slice) -> FileSplit | list[FileSplit]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        start = self._starts[chosen]
        end = self._starts[chosen + 1] if chosen + 1 < len(self) else self._whole.end
        return FileSplit(self._whole.source, start, end - start, _hosts(self._blocks, start, end))


def _hosts(blocks: Sequence[BlockLocation], start: int, end: int) -> tuple[str, ...]:
    """The nodes that hold most of a range."""
    held: Counter[str] = Counter()
    first = max(0, bisect_right(blocks, start, key=lambda block: block.start) - 1)
    for block in blocks[first : bisect_left(blocks, end, key=lambda block: block.start)]:
        overlap = min(end, block.start + block.length) - max(start, block.start)
        held.update(dict.fromkeys(block.hosts, overlap))
    most = max(held.values(), default=0)
    return tuple(host for host, size in held.most_common() if 2 * size >= most)


def _whole(file: Entry, blocks: Sequence[BlockLocation]) -> FileSplit:
    hosts = _hosts(blocks, 0, file.size) if blocks else ()
    block_size = blocks[0].length if len(blocks) > 1 else None
    return FileSplit(file.location, 0, file.size, hosts, block_size, is_whole=True)


class FileInputFormat(InputFormat):
    """Finds files, cuts them and opens them. A subclass writes `read`."""

    splittable = False
    """Whether `read` can take a part of a file: the records that start in the split's range."""
    max_record_size = MAX_RECORD_SIZE

    def __init__(self, *, max_record_size: int | str = MAX_RECORD_SIZE) -> None:
        self.max_record_size = parse_size(max_record_size, "max_record_size")

    def read(self, file: BinaryIO, split: FileSplit) -> Records:
        """The split's records. `file` is decompressed, and stands at its first byte."""
        raise NotImplementedError(f"{type(self).__name__} must define read(file, split).")

    def find(self, source: str) -> Sequence[FileSplit]:
        files = list_files(source)
        return list(map(_whole, files, block_locations_of([file.location for file in files])))

    def can_cut(self, whole: FileSplit) -> bool:
        return self.splittable and not codec_of(whole.source)

    def cut(self, whole: FileSplit, size: int) -> Iterable[FileSplit]:
        if whole.length <= size or not self.can_cut(whole):
            return [whole]
        # As in Hadoop, the last piece takes up to a tenth more rather than leave a sliver.
        return Pieces(whole, range(0, whole.length - size // 10, size))

    def reader(self, split: FileSplit) -> Records:
        with open_file(split.source, split.length) as file:
            yield from self.read(file, split)


def tick() -> None:
    """Tell the running task, if there is one, that work with no records to show goes on."""
    try:
        task = context()
    except RayReduceError:
        return
    task.tick()


def too_large(source: str, offset: int, limit: int) -> RayReduceError:
    return RayReduceError(
        f"The record at offset {offset} of {source} is larger than {format_size(limit)}. "
        "Check that the input format suits the file, or raise its max_record_size=."
    )


class FileOutputFormat(OutputFormat):
    """Names, compresses and closes the parts. A subclass writes `write`, or else `open`."""

    compression: str | None = None
    directory: Directory | None = None

    def __init__(
        self, *, compression: str | None = None, directory: Directory | None = None
    ) -> None:
        if directory is not None and not callable(directory):
            raise RayReduceError(
                f"directory must be a function of a key and a value, not {directory!r}."
            )
        self.compression, self.directory = codec_named(compression), directory

    def write(self, file: BinaryIO, batch: Batch) -> None:
        """Add some records to a part."""
        raise NotImplementedError(f"{type(self).__name__} must define write(file, batch).")

    def empty_schema(self) -> pa.Schema | None:
        """What `result.to_arrow()` has for columns if there are no records, where that is known."""
        return None

    def open(self, location: str) -> RecordWriter:
        """The writer of one file. Replace it where a file has a header, a footer or state."""
        return _PlainWriter(self, create_file(location, self.compression))

    def writer(self, folder: str, name: str) -> RecordWriter:
        name += EXTENSIONS[self.compression] if self.compression else ""
        if self.directory is None:
            return self.open(join(folder, name))
        from rayreduce.formats.directories import DirectoryWriter

        return DirectoryWriter(self.directory, self.open, folder, name)


def parts_among(files: Sequence[str]) -> list[str]:
    """The files that a writer made, without those that a task put beside them."""
    return [file for file in files if file.rpartition("/")[2].startswith("part-")]


class _PlainWriter:
    def __init__(self, format: FileOutputFormat, file: BinaryIO) -> None:
        self._format, self._file = format, file

    def write(self, batch: Batch) -> None:
        self._format.write(self._file, batch)

    def close(self) -> None:
        self._file.close()
