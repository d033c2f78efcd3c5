"""The block store behind the interface of `rayreduce.fs.stores`."""

from collections.abc import Sequence
from typing import Any

from rayreduce.blockstore.catalog import normalize
from rayreduce.blockstore.connection import connection
from rayreduce.blockstore.filesystem import arrow_filesystem
from rayreduce.blockstore.reader import FileReader
from rayreduce.fs.ranges import RangeFile
from rayreduce.fs.stores.arrow import ArrowStore, entry_of
from rayreduce.fs.stores.base import BlockLocation, Entry, changed
from rayreduce.fs.uris import Address


class RrfsStore(ArrowStore):
    threads = 1

    def __init__(self, address: Address) -> None:
        self.filesystem, self._root = arrow_filesystem(), f"/{address.host}"

    def stat_all(self, locations: Sequence[str]) -> list[Entry | None]:
        found = self.filesystem.get_file_info(list(map(self.path, locations)))
        return list(map(entry_of, locations, found))

    def open(self, file: Entry) -> RangeFile:
        def fetch(start: int, stop: int) -> Any:
            reader.seek(start)
            try:
                return reader.read_buffer(stop - start)
            except FileNotFoundError:
                raise changed(file.location) from None

        reader = FileReader(connection(), normalize(file.location))
        if str(reader.modified) != file.version:
            raise changed(file.location)
        return RangeFile(fetch, file.size, is_slow=False, on_close=reader.close)

    def block_locations(self, files: Sequence[str]) -> list[Sequence[BlockLocation]]:
        return list(self.filesystem.handler.block_locations(list(map(self.path, files))))

    def delete_if_empty(self, folder: str) -> None:
        connection().service.delete_if_empty(normalize(folder))
