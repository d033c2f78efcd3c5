"""What all formats of files share. A user's own format can start from these classes too."""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import BufferedReader
from traceback import walk_tb
from typing import Any, BinaryIO, overload

import pyarrow as pa

from rayreduce.commit.areas import Area
from rayreduce.errors import RayReduceError
from rayreduce.formats.compression import EXTENSIONS, codec_named, codec_of
from rayreduce.formats.containers import (
    ANY_BYTES,
    TEXT,
    Content,
    Wanted,
    can_cut_content,
    contents,
    packing_of,
    zip_cut_points,
)
from rayreduce.formats.directories import Directory, DirectoryWriter
from rayreduce.formats.finding import InputFile, list_files
from rayreduce.formats.partitions.folders import FolderColumn
from rayreduce.formats.protocols import (
    BadRecord,
    InputFormat,
    NextFile,
    OutputFormat,
    RecordWriter,
)
from rayreduce.formats.rulers import FileRuler
from rayreduce.formats.seeking.points import Section
from rayreduce.formats.seeking.sections import CODECS, LEAST_SHARE, cut_sections, open_section
from rayreduce.formats.streams import (
    BUFFER,
    buffered_whole,
    create_file,
    fetch_budget,
    open_raw,
    open_stored,
    piece_size,
)
from rayreduce.fs.listing import block_locations
from rayreduce.fs.ranges import RangeFile, pieces
from rayreduce.fs.stores import Entry, store_of
from rayreduce.fs.stores.base import BlockLocation, NotRanged
from rayreduce.fs.stores.local import LocalFile
from rayreduce.fs.uris import join
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB, format_size, parse_size

BATCH_BYTES = MiB  # small enough for the cache, large enough to hide the cost of a call
MAX_RECORD_SIZE = 256 * MiB
MAX_NESTING = 200  # pickling a record takes a few of Python's 1,000 stack frames for each level

Records = Iterator[Batch | tuple[Any, Any] | BadRecord]


@dataclass(frozen=True)
class FileSplit:
    """A range of a file's bytes. It owns the records that start in it."""

    source: str
    start: int
    length: int
    hosts: tuple[str, ...] = ()
    block_size: int | None = None
    """The store's block size, if this is a whole file of several blocks."""
    is_whole: bool = False
    file: Entry | None = field(default=None, repr=False)
    """The version that the planner found. A reader gets that version or fails."""
    notes: tuple[str, ...] = ()
    """Hints for the reader, from the format that wrote the file or the one that found it."""
    is_archive: bool = False
    """Whether it is a piece of a zip file, and so owns the members that start in it."""
    opened: RangeFile | None = field(default=None, repr=False, compare=False)
    """The open file, if `read_ahead` has begun to fetch it."""
    folder_columns: tuple[FolderColumn, ...] = ()
    """What the file's folders add to each of its rows, if it is part of a partitioned table."""
    section: Section | None = field(default=None, repr=False, kw_only=True)
    """Where to enter a compressed file. `start` and `length` then count its content."""

    @property
    def end(self) -> int:
        return self.start + self.length


class Pieces(Sequence[FileSplit]):
    """A file cut at the given offsets. A piece is made only when it is asked for."""

    def __init__(self, whole: FileSplit, starts: Sequence[int]) -> None:
        self._whole, self._starts = whole, starts
        self._blocks = block_locations([whole.source])[0] if whole.hosts else ()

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
        return _piece(self._whole, range(start, end), _hosts(self._blocks, start, end))


def _piece(whole: FileSplit, span: range, hosts: tuple[str, ...]) -> FileSplit:
    return replace(
        whole, start=span.start, length=len(span), hosts=hosts, block_size=None, is_whole=False
    )


def _in_sections(whole: FileSplit, sections: list[tuple[range, Section]]) -> list[FileSplit]:
    [blocks] = block_locations([sections[0][1].file.location])
    splits = []
    for span, section in sections:
        hosts = _hosts(blocks, section.stored.start, section.stored.stop)
        splits.append(replace(_piece(whole, span, hosts), section=section))
    return splits


def _hosts(blocks: Sequence[BlockLocation], start: int, end: int) -> tuple[str, ...]:
    """The nodes that hold most of a range."""
    held: Counter[str] = Counter()
    first = max(0, bisect_right(blocks, start, key=lambda block: block.start) - 1)
    for block in blocks[first : bisect_left(blocks, end, key=lambda block: block.start)]:
        overlap = min(end, block.start + block.length) - max(start, block.start)
        held.update(dict.fromkeys(block.hosts, overlap))
    most = max(held.values(), default=0)
    return tuple(host for host, size in held.most_common() if 2 * size >= most)


def whole_splits(files: Sequence[InputFile]) -> list[FileSplit]:
    """A split for each of some files of one store."""
    located = block_locations([file.entry.location for file in files])
    return [_whole(*file, blocks) for file, blocks in zip(files, located, strict=True)]


def _whole(file: Entry, notes: tuple[str, ...], blocks: Sequence[BlockLocation]) -> FileSplit:
    hosts = _hosts(blocks, 0, file.size) if blocks else ()
    block_size = blocks[0].length if len(blocks) > 1 else None
    return FileSplit(file.location, 0, file.size, hosts, block_size, True, file, notes)


class FileInputFormat(InputFormat):
    """Finds files, cuts them, opens them and unpacks them. A subclass writes `read`."""

    splittable = False
    """Whether `read` can take a part of a file: the records that start in the split's range."""
    unpack = True
    """Whether `read` gets each member of a tar or zip file, and the content of Hadoop's Snappy."""
    max_record_size = MAX_RECORD_SIZE

    _content = ANY_BYTES
    _takes_warc = False
    _override = ""
    _seeks = False
    _ending = b""
    """The bytes that end a record, if any do. A file that has grown is read up to the next."""
    _lead_in: int | None = None
    """How far before its split `read` usually looks. With None, no compressed file is cut."""

    def __init__(self, *, max_record_size: int | str = MAX_RECORD_SIZE) -> None:
        self.max_record_size = parse_size(max_record_size, "max_record_size")

    def read(self, file: BinaryIO, split: FileSplit) -> Records:
        """The split's records. `file` is decompressed, and stands at its first byte."""
        raise NotImplementedError(f"{type(self).__name__} must define read(file, split).")

    def find(self, source: str) -> Sequence[FileSplit]:
        return whole_splits(list_files(source))

    @property
    def _wanted(self) -> Wanted:
        return Wanted(self._content, self.unpack, self._seeks, self._takes_warc, self._override)

    def _packing(self, whole: FileSplit) -> str | None:
        """The codec, or the kind of archive, that is outermost in a file."""
        with open_raw(whole.file or whole.source) as file:
            try:
                return packing_of(file, whole.source, self._wanted)
            except NotRanged:
                return "gzip"

    def _has_ranges(self, whole: FileSplit) -> bool:
        return whole.file is None or store_of(whole.source).can_cut(whole.file)

    def can_cut(self, whole: FileSplit) -> bool:
        return self.splittable and self._has_ranges(whole) and self._packing(whole) is None

    def cut(self, whole: FileSplit, size: int) -> Iterable[FileSplit]:
        if whole.length <= size or not self._has_ranges(whole):
            return [whole]
        if not self.splittable and not whole.source.lower().endswith(".zip"):
            return [whole]
        if (packing := self._packing(whole)) == "zip":
            with open_raw(whole.file or whole.source) as file:
                starts = zip_cut_points(file, whole.source, size)
            return Pieces(replace(whole, is_archive=True), starts) if starts[1:] else [whole]
        if packing or not self.splittable:
            return [whole]
        return Pieces(whole, self._cut_points(whole, size))

    def cut_compressed(
        self, whole: FileSplit, size: int, share: float, area: Area
    ) -> list[FileSplit]:
        """A gzip or bzip2 file that is `share` of the input, in pieces of `size` stored bytes.

        It decompresses the whole file, and may write in the job's `area`. There are no pieces if
        that would not pay or cannot be done, or if a subclass has its own `cut` or `read`.
        """
        if share < LEAST_SHARE or whole.length <= size or not whole.file:
            return []
        is_built_in = self.read.__module__.startswith("rayreduce.")
        if self._lead_in is None or not is_built_in or type(self).cut is not FileInputFormat.cut:
            return []
        codec = self._packing(whole) if self.splittable and self._has_ranges(whole) else None
        if codec is None or codec not in CODECS:
            return []
        try:
            if not can_cut_content(codec, open_raw(whole.file), whole.source, self._wanted):
                return []
        except NotRanged:  # the store decompresses it, and so serves no ranges of it
            return []
        with BufferedReader(open_stored(whole.file, self._fetched(whole)), BUFFER) as stored:
            sections = list(cut_sections(stored, whole.file, codec, size, self._lead_in, area))
        return _in_sections(whole, sections) if sections else []

    def _cut_points(self, whole: FileSplit, size: int) -> Sequence[int]:
        """Where to cut a plain file, for pieces of about `size` bytes."""
        # As in Hadoop, the last piece takes up to a tenth more rather than leave a sliver.
        return range(0, whole.length - size // 10, size)

    def _fetched(self, split: FileSplit) -> Iterable[range]:
        """The pieces of its file that a split's reader will want, as far as is known."""
        margin = 0 if split.is_whole else BUFFER  # for the records at its two ends
        stored = split.section.stored if split.section else range(split.start, split.end)
        start, stop = max(stored.start - margin, 0), stored.stop + margin
        yield from pieces(start, stop, max(piece_size(), 4 * margin))

    def read_ahead(self, splits: Iterable[FileSplit]) -> Iterator[FileSplit]:
        """The same splits. While one is read, the next ones are being fetched."""
        waiting: deque[tuple[FileSplit, int]] = deque()
        held = 0
        for split in splits:
            store, asked = store_of(split.source), 0
            if store.threads > 1 and split.file and store.can_cut(split.file) and not split.section:
                stream = open_stored(split.file, self._fetched(split))
                assert isinstance(stream, RangeFile)
                split, asked = replace(split, opened=stream), stream.fetch_ahead(0, piece_size())
            waiting.append((split, asked))
            held += asked
            while len(waiting) >= store.threads or held > fetch_budget() // 4:
                held -= waiting[0][1]
                yield waiting.popleft()[0]
        while waiting:
            yield waiting.popleft()[0]

    def _opened(self, split: FileSplit) -> Iterator[tuple[BinaryIO, FileSplit]]:
        """What `read` is to be called with: once, or once for each member of an archive."""
        if section := split.section:
            stored = BufferedReader(open_stored(section.file, self._fetched(split)), BUFFER)
            with open_section(stored, section, split.start) as content:
                FileRuler(content, split)
                yield content, split
            return
        stream = split.opened or open_stored(split.file or split.source, self._fetched(split))
        if isinstance(stream, LocalFile):
            stream.ending = lambda: b"" if self._packing(split) else self._ending
        is_small = self._content == TEXT and split.length <= BUFFER and self._has_ranges(split)
        with (
            buffered_whole(stream, is_small)
            if split.is_whole
            else BufferedReader(stream, BUFFER) as file
        ):
            ruler = FileRuler(file, split)
            if not (split.is_whole or split.is_archive or codec_of(split.source)):
                yield file, split
                return
            span = range(split.start, split.end) if split.is_archive else None
            for found in contents(Content(file, split.source, split.length), self._wanted, span):
                ruler.enter(found)
                is_member = found.name != split.source
                yield found.file, _member(found, split) if is_member else split

    def _read_each(
        self, split: FileSplit, read: Callable[[BinaryIO, FileSplit], Iterable[Any]]
    ) -> Iterator[Any]:
        for file, inner in self._opened(split):
            if inner is not split:
                yield NextFile(inner)
            yield from read(file, inner)

    def reader(self, split: FileSplit) -> Records:
        return self._read_each(split, self.read)


def _member(found: Content, archive: FileSplit) -> FileSplit:
    whole = FileSplit(found.name, 0, found.size, is_whole=True)
    return replace(whole, notes=archive.notes, folder_columns=archive.folder_columns)


def too_large(source: str, offset: int, limit: int) -> RayReduceError:
    return RayReduceError(
        f"The record at offset {offset} of {source} is larger than {format_size(limit)}. "
        "Check that the input format suits the file, or raise its max_record_size=."
    )


@contextmanager
def arrow_errors(source: str, format: str) -> Iterator[None]:
    """Name the file in the errors of one of Arrow's readers."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow raises a bare OSError for a damaged page too. A store's own deserves a retry.
        if isinstance(error, MemoryError) or _came_from_store(error):
            raise
        raise RayReduceError(
            f"{source} is cut short, damaged or not {format} ({str(error).strip()}). "
            "Fetch it again, or choose the input format that suits it."
        ) from None


def _came_from_store(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.startswith("rayreduce.fs.") for module in modules)


class FileOutputFormat(OutputFormat):
    """Names, compresses and closes the parts. A subclass writes `write`, or else `open`."""

    compression: str | None = None
    directory: Directory | None = None
    _extension = ""
    """What ends a part's name, before any codec's extension."""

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

    def file_name(self, name: str) -> str:
        return name + self._extension + (EXTENSIONS[self.compression] if self.compression else "")

    def writer(self, folder: str, name: str) -> RecordWriter:
        name = self.file_name(name)
        if self.directory is None:
            return self.open(join(folder, name))
        return DirectoryWriter(self.directory, self.open, folder, name)


class _PlainWriter:
    def __init__(self, format: FileOutputFormat, file: BinaryIO) -> None:
        self._format, self._file = format, file

    def write(self, batch: Batch) -> None:
        self._format.write(self._file, batch)

    def close(self) -> None:
        self._file.close()
