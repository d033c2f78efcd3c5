"""`rrfs://` for pandas, Dask and whatever else opens files through fsspec."""

import io
from typing import Any

from fsspec.implementations.arrow import ArrowFSWrapper

from rayreduce.blockstore.catalog import normalize
from rayreduce.blockstore.filesystem import arrow_filesystem, create
from rayreduce.blockstore.writer import FileWriter


class RayReduceFileSystem(ArrowFSWrapper):  # type: ignore[misc]
    """Its storage options, `replication` and `block_size`, apply to the files that it writes."""

    protocol = "rrfs"
    fsid = "rrfs"

    def __init__(self, **options: Any) -> None:
        self._settings = {k: options.pop(k) for k in ("replication", "block_size") if k in options}
        super().__init__(arrow_filesystem(), **options)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return list(map(cls._strip_protocol, path))
        return normalize(str(path))

    def _open(self, path: str, mode: str = "rb", *args: Any, **options: Any) -> Any:
        if mode in ("wb", "xb"):
            return _Output(create(path, replace=mode == "wb", **self._settings))
        return super()._open(path, mode, *args, **options)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        for each in self.expand_path(path):
            super().rm(each, recursive, maxdepth)

    def rmdir(self, path: str) -> None:
        if self.ls(path):
            raise OSError(f"{path} is not empty. Use rm(path, recursive=True).")
        super().rmdir(path)


class _Output(io.BufferedIOBase):
    """Adapts a `FileWriter` to the `io` interface that text wrappers and pandas expect."""

    mode = "wb"

    def __init__(self, writer: FileWriter) -> None:
        self._writer = writer

    def __del__(self) -> None:
        """Do not close, as other files do here: that would commit a half-written file."""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._writer.write(data)

    def tell(self) -> int:
        return self._writer.tell()

    def close(self) -> None:
        super().close()
        self._writer.close()
