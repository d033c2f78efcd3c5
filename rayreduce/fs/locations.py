"""Where a byte range lives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from rayreduce.fs.uris import is_local, resolve


class BlockLocation(NamedTuple):
    start: int
    length: int
    hosts: tuple[str, ...]
    """The ids of the Ray nodes that hold a replica."""


@runtime_checkable
class Located(Protocol):
    """The handler of a `pyarrow.fs.PyFileSystem` that keeps files in blocks on nodes."""

    def block_locations(self, paths: Sequence[str]) -> list[Sequence[BlockLocation]]: ...


def block_locations(location: str) -> Sequence[BlockLocation]:
    """A file's blocks in order, or none where the store does not tell."""
    return block_locations_of([location])[0]


def block_locations_of(locations: Sequence[str]) -> list[Sequence[BlockLocation]]:
    """The same for many files of one file system, with a call for each thousand."""
    if locations and not is_local(locations[0]):
        handler = getattr(resolve(locations[0])[0], "handler", None)
        if handler and isinstance(handler, Located):
            return handler.block_locations([resolve(location)[1] for location in locations])
    return [()] * len(locations)
