"""Seeded data, generated once for each scale and kept."""

import functools
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Data:
    """Where data sets are kept, and how large they are beside their usual size."""

    folder: Path
    scale: float

    def scaled(self, usual: int) -> int:
        return max(1, round(usual * self.scale))


Dataset = Callable[[Data], Path]


def dataset(write: Callable[[Data, np.random.Generator], None]) -> Dataset:
    """Turn a function that fills `data.folder` into one that returns the cached folder."""

    @functools.wraps(write)
    def find(data: Data) -> Path:
        folder = data.folder / f"{write.__name__}-x{data.scale:g}"
        if not folder.exists():
            data.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=data.folder) as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                seed = zlib.crc32(write.__name__.encode())
                write(Data(draft, data.scale), np.random.default_rng(seed))
                draft.rename(folder)
        return folder

    return find
