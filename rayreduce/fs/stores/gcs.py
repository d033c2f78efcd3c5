"""Google Cloud Storage, treated as a flat store in which folders need no marker objects."""

from collections.abc import Iterable
from contextlib import suppress

from pyarrow.fs import FileType

from rayreduce.errors import RayReduceError
from rayreduce.fs.stores.arrow import ArrowStore
from rayreduce.fs.stores.base import Entry, Store, file_or_prefix, with_folders
from rayreduce.fs.uris import Address, path_of


class GcsStore(ArrowStore):
    has_folders = False
    keeps_version = True

    def __init__(self, address: Address) -> None:
        if "retry_limit_seconds=" not in address.query:  # by default, Arrow retries for 15 minutes
            query = "&".join(filter(None, (address.query, "retry_limit_seconds=30")))
            address = address._replace(query=query)
        super().__init__(address)
        self._bucket = address.host

    def path(self, location: str) -> str:
        if "//" in path_of(location):
            raise RayReduceError(
                f"{location} has two slashes in a row, and Arrow's GCS client cannot open such a "
                "name. Rename the object."
            )
        return super().path(location)

    def stat(self, location: str) -> Entry | None:
        entry = super().stat(location.removesuffix("/"))
        if entry and not entry.is_folder:
            beside = self.filesystem.get_file_info(self.path(location) + "/")
            file = None if location.endswith("/") else entry
            return file_or_prefix(location, file, beside.type == FileType.Directory)
        return entry and entry._replace(location=location)

    def file(self, location: str) -> Entry | None:
        entry = super().stat(location)
        return None if entry is None or entry.is_folder else entry

    def listing(self, folder: str, recursive: bool) -> Iterable[tuple[str, Entry]]:
        """Arrow's own listing leaves out the folders that have no marker."""
        return with_folders(folder, self._selected(folder, True), recursive)

    def move(self, source: str, target: str) -> None:
        self.filesystem.copy_file(self.path(source), self.path(target))
        self.delete(source)

    def make_folder(self, location: str, *, parents: bool) -> None:
        """Only check that the bucket exists. Arrow would create one, even under a mistyped name."""
        # A user who may write objects may not be allowed to look up the bucket.
        with suppress(OSError):
            if parents and self.filesystem.get_file_info(self._bucket).type == FileType.NotFound:
                raise RayReduceError(f"There is no bucket gs://{self._bucket}. Check its name.")

    def delete_tree(self, folder: str) -> None:
        Store.delete_tree(self, folder)
