"""Where a byte range lives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from rayreduce.fs.uris import resolve


class BlockLocation(NamedTuple):
    start: int
    length: int
    hosts: tuple[str, ...]
    """The ids of the Ray nodes that hold a replica."""


@runtime_checkable
class Located(Protocol):
    """The handler of a `pyarrow.fs.PyFileSystem` that keeps files in blocks on nodes."""

    def block_locations(self, path: str) -> Sequence[BlockLocation]: ...


def block_locations(location: str) -> Sequence[BlockLocation]:
    """A file's blocks in order, or none where the store does not tell."""
    filesystem, path = resolve(location)
    handler = getattr(filesystem, "handler", None)
    return handler.block_locations(path) if handler and isinstance(handler, Located) else ()
