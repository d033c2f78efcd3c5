"""What the top of a CSV file says about the rest: its delimiter and its columns."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.csv.rows import Dialect
from rayreduce.formats.files import too_large
from rayreduce.formats.rows import Names, first_repeated
from rayreduce.sizes import KiB

DELIMITERS = (b",", b";", b"\t")

_SAMPLE_BYTES, _SAMPLE_ROWS = 16 * KiB, 20
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n|\Z)")
_BLANK_LINES = re.compile(rb"(?:[ \t,;]*+(?:[\r\n]|\Z))*+")
_EXCEL_HINT = re.compile(rb"sep=([^\r\n])[\r\n]")
_FIGURE = re.compile(rb" ?[-+]?\.?\d[-+\d.,:/ TZ%]*")  # a number, a date or a time
# Values that may appear among numbers: 1e-05, <0.01, $5, #DIV/0!, or a blank.
_ODD_VALUE = re.compile(
    r"(?is)#.+[!?]|\\N|\W*+(?:\d.*|n/?a|na[nt]|null|none|nil|missing|unknown|inf(?:inity)?)?\W*+"
)
_ENOUGH_FIGURES = 10  # with fewer numbers below it, a word may well be just another value
_WIDEST_TITLE = 3  # in cells: below a wider first row, words are more likely to be units

TITLE_ADVICE = "If there is a title above the header, pass skip_rows=."


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: tuple[str, ...]
    padding: int
    """How many unnamed columns follow the named ones. They must stay empty."""
    start: int
    """The offset of the first row of data."""
    is_spaced: bool = False
    """Whether a space follows each delimiter, as in `id, name`."""
    header: tuple[bytes, ...] = ()
    """The raw cells of the header, if there is one."""


def check_same_table(
    first_source: str, first: Layout, source: str, layout: Layout, must_agree: bool
) -> None:
    """Refuse a file that seems to continue the first one's table without repeating its header.

    Unless `must_agree`, the headers may differ: the files were given separately, or `names=`
    replaces them. The file is then refused only if its first row holds a number or a date.
    """
    known, found = (
        {cell.strip().lower() for cell in each.header} - {b""} for each in (first, layout)
    )
    is_alike = len(first.header) == len(layout.header) and found and known.isdisjoint(found)
    if is_alike and (must_agree or any(map(_FIGURE.fullmatch, found))):
        row = layout.dialect.delimiter.join(layout.header).decode(errors="replace")
        raise RayReduceError(
            f"The first row of {source}, {brief(row)}, shares no name with the header of "
            f"{first_source}, so it may be data. Give each piece of a table the header, or pass "
            "header=False and names=. Give different tables an rr.Input and a CsvInput each."
        )


def check_same_order(first_source: str, first: Layout, source: str, layout: Layout) -> None:
    """Refuse a file that has the first one's columns in other places, for `names=`."""
    known, found = ([cell.strip().lower() for cell in each.header] for each in (first, layout))
    if known != found and sorted(known) == sorted(found):
        raise RayReduceError(
            f"{source} has the columns of {first_source} in another order, so names= would swap "
            "them. Leave out names=, and the columns are matched by their headers."
        )


@dataclass(frozen=True)
class LayoutOptions:
    delimiter: bytes | None
    quote: bytes
    header: bool
    names: Names
    skip_rows: int
    doubts_header: bool
    """Whether to refuse a first row that seems to be a title."""

    def read(
        self, file: BinaryIO, source: str, decode: Callable[[bytes], str], limit: int
    ) -> tuple[Layout | None, bytes]:
        """Return the file's layout, or None if it has no rows, and the bytes read to learn it."""
        head = b""
        while True:
            wanted = max(_SAMPLE_BYTES, len(head))
            head += (more := file.read(wanted))
            final = len(more) < wanted
            if (layout := self._layout(head, final, source, decode)) or final:
                return layout, head
            if len(head) > limit:
                raise too_large(source, 0, limit)

    def _layout(
        self, head: bytes, final: bool, source: str, decode: Callable[[bytes], str]
    ) -> Layout | None:
        top = len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0
        delimiter = self.delimiter
        if b"\0" in head[:2]:
            raise RayReduceError(
                f"{source} starts with a zero byte, as UTF-16 without a byte-order mark does. "
                'Pass encoding="utf-16-le" or "utf-16-be".'
            )
        if hint := _EXCEL_HINT.match(head, top):
            top, delimiter = _skip(_LINE, head, top), delimiter or hint[1]
        for _ in range(min(self.skip_rows, len(head))):
            top = _skip(_LINE, head, top)
        if self.header:
            top = _skip(_BLANK_LINES, head, top)
        samples: dict[bytes, tuple[list[list[bytes]], int]] = {}
        for each in [delimiter] if delimiter else DELIMITERS:
            if each in head or not samples:
                dialect = Dialect(each, self.quote)
                rows, used = dialect.rows(head[top:], final=final)
                if not rows:
                    return None
                after = int(rows.starts[1]) if len(rows) > 1 else used
                cells = [dialect.cells(row) for row in rows[:_SAMPLE_ROWS]]
                samples[each] = [row for row in cells if any(row)] or cells[:1], after
        decode(b"".join(next(iter(samples.values()))[0][0]) if self.header else b"")
        chosen = _choose({each: rows for each, (rows, _) in samples.items()}, source, delimiter)
        (first, *others), after = samples[chosen]
        dialect = Dialect(chosen, self.quote)
        start = top + after if self.header else top
        if self.names:
            return Layout(dialect, self.names, 0, start, header=tuple(first) if self.header else ())
        if not self.header:
            return Layout(dialect, tuple(f"column_{n}" for n in range(len(first))), 0, start)
        header = head[top:start].rstrip(b"\r\n")
        if self.doubts_header and others and _is_title(first, others[0], others[1:]):
            raise RayReduceError(
                f"The first row of {source}, {brief(decode(header))}, seems to be a title: the "
                "second has words where those below it have figures. Pass skip_rows=1 to skip it, "
                "or skip_rows=0 if it is the header."
            )
        if is_spaced := 0 < header.count(chosen) == header.count(chosen + b" ") and len(first) > 1:
            first = dialect.cells(dialect.without_spaces(header))
        names, width = list(map(decode, first)), len(first)
        while len(names) > 1 and not names[-1]:
            if any(any(row[len(names) - 1 :]) for row in others):
                raise RayReduceError(
                    f"The header of {source}, {brief(names)}, has no name for column "
                    f"{len(names)}. {TITLE_ADVICE} Or name every column with names=."
                )
            names.pop()
        if (name := first_repeated(names)) is not None:
            raise RayReduceError(
                f"The header of {source} has the repeated column name {brief(name)}. Name every "
                f"column with names=, or pass header=False if it is no header. {TITLE_ADVICE}"
            )
        return Layout(dialect, tuple(names), width - len(names), start, is_spaced, tuple(first))


def _skip(pattern: re.Pattern[bytes], head: bytes, position: int) -> int:
    match = pattern.match(head, position)
    assert match
    return match.end()


def _is_title(first: list[bytes], second: list[bytes], rows: list[list[bytes]]) -> bool:
    """Whether `first` is a title and `second` the header, though both have as many cells."""
    if not (1 < len(first) == len(set(second)) == len(second) and all(first) and rows):
        return False
    if any(_ODD_VALUE.fullmatch(cell.decode(errors="replace")) for cell in second):
        return False
    columns = zip(*rows, strict=False)
    figures = sum(len(column) for column in columns if all(map(_FIGURE.fullmatch, column)))
    is_prose = first[1].startswith(b" ") and not second[1].startswith(b" ")
    return figures > 0 if is_prose else figures >= _ENOUGH_FIGURES and len(first) <= _WIDEST_TITLE


def _choose(samples: dict[bytes, list[list[bytes]]], source: str, given: bytes | None) -> bytes:
    """The one delimiter that cuts the first row into cells, and the next rows into as many."""
    widths = {each: list(map(len, rows)) for each, rows in samples.items()}
    in_first = [each for each in widths if widths[each][0] > 1]
    if given or len(in_first) == 1:
        return given or in_first[0]
    if in_first:
        agreeing = {each: widths[each].count(widths[each][0]) for each in in_first}
        best = [each for each in in_first if agreeing[each] == max(agreeing.values())]
        if len(best) > 1:
            raise RayReduceError(
                f"The cells of {source} could be separated by "
                f"{' or by '.join(repr(each.decode()) for each in best)}. Pass delimiter=. "
                + TITLE_ADVICE
            )
        return best[0]
    for each, (_, *below) in widths.items():
        for width, count in Counter(below).most_common(1):
            if width > 1 and 2 * count >= len(below):
                raise RayReduceError(
                    f"The first row of {source} is one cell, but those below it have {width}, "
                    f"separated by {each.decode()!r}. {TITLE_ADVICE} If the file has one column, "
                    "pass a delimiter= that it does not use."
                )
    return DELIMITERS[0]
