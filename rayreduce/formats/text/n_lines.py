"""A map for every so many lines."""

import pickle
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from rayreduce.errors import RayReduceError
from rayreduce.formats.decoding import decode_lines
from rayreduce.formats.files import FileSplit, Pieces, Records
from rayreduce.formats.lines import Lines
from rayreduce.formats.streams import tick
from rayreduce.formats.text.plain import TextInput
from rayreduce.sizes import GiB, format_size

MAX_HELD = GiB
"""How many bytes of one file's lines, compressed, the plan may carry to the maps."""


@dataclass(frozen=True)
class _HeldLines(FileSplit):
    """A split that carries its lines, since their file can only be read from its start."""

    held: tuple[bytes, ...] = field(default=(), repr=False)


class NLineInput(TextInput):
    """`TextInput` that gives each map `n` lines, for when a line stands for a lot of work."""

    packs = False

    def __init__(self, n: int = 1, **options: Any) -> None:
        super().__init__(**options)
        if type(n) is not int or n < 1:
            raise RayReduceError(f"NLineInput takes a number of lines, 1 or more, not {n!r}.")
        self.n = n

    def cut(self, whole: FileSplit, size: int) -> Iterable[FileSplit]:
        if self.can_cut(whole):
            return Pieces(whole, [at for each in self._opened(whole) for at in self._starts(*each)])
        splits: list[FileSplit] = []
        room = MAX_HELD
        for split in (split for each in self._opened(whole) for split in self._held(*each)):
            splits.append(split)
            if (room := room - sum(map(len, split.held))) < 0:
                raise RayReduceError(
                    f"NLineInput must hold the lines of {whole.source}, which cannot be entered in "
                    f"the middle, and they take over {format_size(MAX_HELD)}. Unpack it first."
                )
        return splits

    def _starts(self, file: BinaryIO, whole: FileSplit) -> Iterator[int]:
        count = 0
        for lines in self.lines(file, whole):
            yield from lines.offsets[-count % self.n :: self.n].tolist()
            count += len(lines)
            tick()

    def _held(self, file: BinaryIO, whole: FileSplit) -> Iterator[_HeldLines]:
        def split() -> _HeldLines:
            return _HeldLines(whole.source, start, end - start, held=tuple(held))

        held: list[bytes] = []
        count = start = end = 0
        for lines in self.lines(file, whole):
            while lines:
                some, lines = lines[: self.n - count], lines[self.n - count :]
                start = start if held else int(some.offsets[0])
                end = int(some.offsets[-1] + some.ends[-1] - some.starts[-1]) + 1
                held.append(_packed(some))
                if not (count := (count + len(some)) % self.n):
                    yield split()
                    held = []
            tick()
        if held:
            yield split()

    def reader(self, split: FileSplit) -> Records:
        if not isinstance(split, _HeldLines):
            yield from super().reader(split)
            return
        for packed in split.held:
            yield from decode_lines(_unpacked(packed), self._scanned, self.errors)


def _packed(lines: Lines) -> bytes:
    first = lines.starts[0]
    bounds = np.stack([lines.starts - first, lines.ends - first, lines.offsets])
    return zlib.compress(pickle.dumps((lines.span(), np.diff(bounds, prepend=0).tobytes())), 1)


def _unpacked(packed: bytes) -> Lines:
    data, steps = pickle.loads(zlib.decompress(packed))
    return Lines(data, *np.frombuffer(steps, np.int64).reshape(3, -1).cumsum(axis=1))
