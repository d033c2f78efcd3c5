"""Recognises a file's type by its first bytes, and unpacks compressed files and archives."""

import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from stat import S_ISLNK
from typing import IO, Any, BinaryIO, NamedTuple, cast

from rayreduce.errors import RayReduceError
from rayreduce.formats.compression import EXTENSIONS, codec_of, decompressing
from rayreduce.formats.hadoop_codecs import starts_as_snappy
from rayreduce.formats.logged_tables import log_of, table_refusal
from rayreduce.formats.unpacked import HEAD, Chunks, unpacked
from rayreduce.fs.listing import is_hidden
from rayreduce.sizes import MiB

MAX_LAYERS = 8
"""How deeply compressed files and archives may be nested."""

TEXT, ANY_BYTES = "text", "any bytes"

_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18\x04\0\0\0",  # or pzstd's skippable frame
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ\0|\]\0\0..(?:\xff{8}|.{5}\0{3})\0",  # or the older .lzma
    "zip": rb"PK(?:\x03\x04|\x05\x06)",
    "Parquet": rb"PAR1\x15",
    "ORC": rb"ORC.{0,64}\0",  # text may start with ORC too, so a zero byte must follow
    "Avro": rb"Obj\x01.{1,300}avro\.",
    "WARC": rb"WARC/[01]\.\d+\r?\n[\w-]+:",
    "record": rb"RRRECORD.\0",
    "SequenceFile": rb"SEQ[\x04-\x06]",
    "Arrow": rb"ARROW1\0",
    "SQLite": rb"SQLite format 3\0",
    "PDF": rb"%PDF-\d\.\d+\s+%[\x80-\xff]",
    "Office": rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
    "LZO": rb"\x89LZO\0",
    "compress": rb"\x1f\x9d[\x89-\x90]",
    "zip -s": rb"PK\x07\x08PK\x03\x04",
    "lz4 -l": rb"\x02\x21\x4c\x18",
    "framed Snappy": rb"\xff\x06\0\0sNaPpY",
}
_KINDS = list(_SIGNATURES)
_SIGNATURE = re.compile(b"|".join(b"(%s)" % each for each in _SIGNATURES.values()), re.DOTALL)

_ADVICE = {
    "Parquet": "a Parquet file. Use rr.ParquetInput().",
    "record": "a record file. Use rr.RecordInput().",
    "SequenceFile": "a SequenceFile. Use rr.SequenceFileInput().",
    "SQLite": "a SQLite database. Use rr.SqlInput(), on sqlite:///PATH.",
    "ORC": "an ORC file. Use rr.OrcInput().",
    "Avro": "an Avro file. Use rr.AvroInput().",
    "WARC": "a WARC file. Use rr.WarcInput().",
    "Arrow": "an Arrow IPC file. Read it with rr.WholeFileInput() and pyarrow.ipc, or convert it "
    "to Parquet.",
    "PDF": "a PDF document. Read it with rr.WholeFileInput() and a PDF library.",
    "Office": "a spreadsheet or another office document. Save it as CSV or text, or read it with "
    "rr.WholeFileInput(unpack=False).",
}
_TARBALLS = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
_SNAPPY = ".snappy"
_NO_HEADER = bytes(HEAD)
_OFFICE_MEMBERS = {"[Content_Types].xml", "META-INF/manifest.xml"}


class Wanted(NamedTuple):
    """What a reader can take."""

    content: str
    """TEXT, ANY_BYTES, or a kind of file that has a signature."""
    unpacks: bool = True
    """Whether archives, Hadoop's Snappy and nested codecs are undone, or just the outer codec."""
    seeks: bool = False
    """Whether it needs random access. Packed content is then copied to a disk first."""
    takes_warc: bool = False
    """Whether it may read a WARC file as text, for a mapper that parses WARC by itself."""
    override: str = ""
    """How the user can make it read a file that it refuses, if there is a way."""


class Content(NamedTuple):
    file: BinaryIO
    name: str
    """The file's location, or ARCHIVE/MEMBER."""
    size: int
    stored: range = range(0)
    """For a member of the outermost zip file, its bytes in that file."""


def _kind_of(head: bytes) -> str | None:
    if head[257:262] == b"ustar" or head[99:100] == b"\0":  # the oldest tar has no signature
        try:
            tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            pass
        else:
            return "tar"
    match = _SIGNATURE.match(head)
    return _KINDS[match.lastindex - 1] if match and match.lastindex else None


def packing_of(file: BinaryIO, source: str, wanted: Wanted, name: str | None = None) -> str | None:
    """The codec or the kind of archive that must be undone first. Refuses what cannot be read.

    Binary data may start like gzip by chance, and a .docx is a zip. So for a reader of ANY_BYTES,
    the extension of `name` must agree with the first bytes.
    """
    name = source if name is None else name
    head, is_any = file.peek(HEAD)[:HEAD], wanted.content == ANY_BYTES  # type: ignore[attr-defined]
    is_empty_tar = head == _NO_HEADER and name.lower().endswith((".tar", *_TARBALLS))
    kind, named = "tar" if is_empty_tar else _kind_of(head), codec_of(name)
    if wanted.unpacks and name.lower().endswith(_SNAPPY) and (not is_any or starts_as_snappy(head)):
        named = "snappy"
    if kind is None:
        return named
    if kind in EXTENSIONS:
        is_tarball = wanted.unpacks and name.lower().endswith(_TARBALLS)
        return kind if named or is_tarball or not is_any else None
    if kind in ("tar", "zip"):
        is_meant = kind == "tar" or not is_any or name.lower().endswith(".zip")
        return kind if wanted.unpacks and is_meant else None
    if is_any or kind == wanted.content or (kind == "WARC" and wanted.takes_warc):
        return None
    raise _refusal(source, kind, wanted.override)


def _refusal(source: str, kind: str, override: str = "") -> RayReduceError:
    packed = f"packed with {kind}, which is not read. Repack it with gzip, zstd, tar or zip."
    anyway = f" To read its bytes as lines all the same, pass {override}." if override else ""
    return RayReduceError(f"{source} is {_ADVICE.get(kind, packed)}{anyway}")


def contents(
    outer: Content, wanted: Wanted, span: range | None = None, name: str = "", layers: int = 0
) -> Iterator[Content]:
    """The files inside a file, in their stored order. A plain file gives itself.

    Of a zip file, only the members that start in `span`. `name` is the file's own, less the
    extensions of the codecs that have been undone.
    """
    file, source = outer.file, outer.name
    name = name or source
    if layers > MAX_LAYERS:
        raise RayReduceError(f"{source} is packed more than {MAX_LAYERS} layers deep. Unpack it.")
    packing = packing_of(file, source, wanted, name) if wanted.unpacks or not layers else None
    needs_disk = layers > 0 and (packing == "zip" or (packing is None and wanted.seeks))
    if packing is None and not needs_disk:
        yield outer
        return
    with _on_disk(file) if needs_disk else nullcontext(file) as file:
        if packing is None:
            yield outer._replace(file=file)
        elif packing in ("tar", "zip"):
            members = _in_tar(file, source) if packing == "tar" else _in_zip(file, source, span)
            for member in _visible(members, source, is_whole=span is None):
                with member.file:
                    placed = member._replace(stored=range(0)) if layers else member
                    yield from contents(placed, wanted, None, "", layers + 1)
        else:
            inner_name = _without_codec(name)
            with decompressing(file, packing, source) as inner:
                yield from contents(
                    Content(inner, source, outer.size), wanted, None, inner_name, layers + 1
                )


def can_cut_content(codec: str, file: BinaryIO, source: str, wanted: Wanted) -> bool:
    """Whether a compressed file's content may be read in ranges. This closes `file`.

    Not if it is packed again, or is WARC: a mapper that parses WARC's lines needs whole records.
    """
    with decompressing(file, codec, source) as inner:
        if _kind_of(inner.peek(HEAD)[:HEAD]) == "WARC":  # type: ignore[attr-defined]
            return False
        return packing_of(inner, source, wanted, _without_codec(source)) is None


def _without_codec(name: str) -> str:
    return name.rpartition(".")[0] if codec_of(name) or name.lower().endswith(_SNAPPY) else name


@contextmanager
def _on_disk(file: BinaryIO) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy, MiB)
        copy.seek(0)
        yield copy


@contextmanager
def _explained(source: str) -> Iterator[None]:
    import lzma
    import zlib

    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise RayReduceError(
            f"The archive {source} is cut short or damaged ({error}). Fetch it again."
        ) from None
    except (NotImplementedError, RuntimeError) as error:  # a password, or an unknown method
        raise RayReduceError(f"Cannot unpack {source}: {error}. Unpack it yourself.") from None


def _visible(members: Iterator[Content | None], source: str, is_whole: bool) -> Iterator[Content]:
    has_hidden, seen = False, set[str]()
    for member in members:
        has_hidden = has_hidden or not member
        if member:
            _check_unique(member.name, seen, source)
            yield member
    if is_whole and has_hidden and not seen:
        raise RayReduceError(
            f"The archive {source} holds only files whose names, or whose folders' names, start "
            "with _ or a dot. Unpack it, and name them."
        )


def _check_unique(member: str, seen: set[str], source: str) -> None:
    if member in seen:
        raise RayReduceError(
            f"The archive {source} holds {member.removeprefix(f'{source}/')} more than once, as "
            "one that was updated does. Unpack it, which keeps the last."
        )
    seen.add(member)


def _plain_name(name: str) -> str:
    return "/".join(step for step in name.split("/") if step not in ("", ".", ".."))


def _member(
    archive: str, name: str, size: int, is_link: bool, open: Callable[[], IO[bytes] | None]
) -> Content | None:
    """A member of an archive. None if its name is hidden, by the same rule as in a folder."""

    def pieces() -> Chunks:
        with _explained(archive), cast(IO[bytes], open()) as stream:
            while piece := stream.read(MiB):
                yield piece

    name = _plain_name(name)
    if found := log_of(f"/{name}"):
        raise table_refusal(archive + found[0], found[1])
    if is_hidden(name):
        return None
    if is_link:
        raise RayReduceError(
            f"{name} in the archive {archive} is a link. Unpack the archive, or pack the files "
            "themselves (tar --dereference --hard-dereference)."
        )
    return Content(unpacked(pieces), f"{archive}/{name}", size)


def _open_zip(file: BinaryIO, source: str) -> zipfile.ZipFile:
    with _explained(source):
        archive = zipfile.ZipFile(file)
    if not _OFFICE_MEMBERS.isdisjoint(archive.namelist()):
        raise _refusal(source, "Office")
    if min((info.header_offset for info in archive.infolist()), default=0):
        raise RayReduceError(
            f"{source} seems to be several zip files joined, of which only the last can be read. "
            "Give the job each one by itself."
        )
    return archive


def zip_cut_points(file: BinaryIO, source: str, size: int) -> list[int]:
    """Starts of members, at least `size` bytes apart."""
    members, points = _open_zip(file, source).infolist(), [0]
    seen: set[str] = set()
    for info in sorted(members, key=lambda each: each.header_offset):
        if not info.is_dir() and not is_hidden(name := _plain_name(info.filename)):
            _check_unique(f"{source}/{name}", seen, source)
            if info.header_offset - points[-1] >= size:
                points.append(info.header_offset)
    return points


def _in_zip(file: BinaryIO, source: str, span: range | None) -> Iterator[Content | None]:
    archive = _open_zip(file, source)
    for info in archive.infolist():
        if not info.is_dir() and (span is None or info.header_offset in span):
            is_link, open = S_ISLNK(info.external_attr >> 16), partial(archive.open, info)
            member = _member(source, info.filename, info.file_size, is_link, open)
            stored = range(info.header_offset, info.header_offset + info.compress_size)
            yield member and member._replace(stored=stored)


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged header, or the lack of one, for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        errors: Any = tarfile
        try:
            header = super().fromtarfile(archive)
        except errors.EOFHeaderError:
            archive.has_ended = True
            raise
        except errors.HeaderError as error:
            if isinstance(error, errors.EmptyHeaderError) and getattr(archive, "has_ended", False):
                raise
            raise tarfile.ReadError(str(error)) from None
        archive.has_ended = False
        return header


def _in_tar(file: BinaryIO, source: str) -> Iterator[Content | None]:
    with _explained(source):  # zeros are passed over, for archives that were joined with cat
        archive = tarfile.TarFile(fileobj=file, ignore_zeros=True, tarinfo=_StrictHeader)
    while True:
        with _explained(source):
            info = archive.next()
        if info is None:
            return
        archive.members.clear()  # type: ignore[attr-defined]
        if (is_link := info.issym() or info.islnk()) or info.isreg():
            open = partial(archive.extractfile, info)
            yield _member(source, info.name, info.size, is_link, open)
