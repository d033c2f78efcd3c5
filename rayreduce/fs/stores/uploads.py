"""S3's multipart uploads. An upload is invisible until it is completed."""

import base64
import hashlib
import io
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from rayreduce.fs.stores.base import Entry
from rayreduce.fs.threads import Backlog
from rayreduce.sizes import GiB, MiB

if TYPE_CHECKING:
    from rayreduce.fs.stores.s3 import S3Store

FIRST_PART = 8 * MiB
_COPIED_PART = 256 * MiB
_MOST_PARTS, _LARGEST_PART = 10_000, 5 * GiB
IN_FLIGHT = 25 * MiB  # with more than this unsent, a writer waits
_TAG = "rayreduce-upload"


def content_md5(data: bytes | bytearray) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def part_size(number: int) -> int:
    """The size doubles every 1,000 parts, so that the 10,000 parts of an upload hold 8 TB."""
    return FIRST_PART << (number - 1) // 1000


class Upload:
    def __init__(self, store: "S3Store", location: str, token: str) -> None:
        """`token` names the upload to any process: a tag for its object, then the upload id."""
        self.store, self.location, self.token = store, location, token
        self._tag, _, upload_id = token.partition(":")
        self._names = {"Key": store.key(location), "UploadId": upload_id}
        self._parts: dict[int, tuple[str, int]] = {}
        """The ETag and the size of each part, by part number."""
        self._version = ""

    @staticmethod
    def begin(store: "S3Store", location: str) -> "Upload":
        key, tag = store.key(location), secrets.token_hex(8)
        begun = store.ask("create_multipart_upload", Key=key, Metadata={_TAG: tag})
        return Upload(store, location, f"{tag}:{begun['UploadId']}")

    @property
    def size(self) -> int:
        return sum(size for _, size in self._parts.values())

    def send(self, number: int, data: bytes | bytearray) -> None:
        sent = self.store.ask(
            "upload_part", **self._names, PartNumber=number, Body=data, ContentMD5=content_md5(data)
        )
        self._parts[number] = sent["ETag"], len(data)

    def copy(self, source: Entry) -> None:
        """Fill the upload from an object of any size. The server does the work, if it can."""
        step = min(max(_COPIED_PART, -(-source.size // _MOST_PARTS)), _LARGEST_PART)

        def copy_part(start: int) -> None:
            stop, number = min(start + step, source.size), start // step + 1
            span = {"CopySourceRange": f"bytes={start}-{stop - 1}"} if source.size > step else {}
            copied = self.store.ask(
                "upload_part_copy",
                **self._names,
                PartNumber=number,
                CopySource={"Bucket": self.store.bucket, "Key": self.store.key(source.location)},
                **span,
            )
            self._parts[number] = copied["CopyPartResult"]["ETag"], stop - start

        if source.size:
            with suppress(NotImplementedError):
                list(self.store.each(copy_part, range(0, source.size, step)))
                return
        with self.store.open(source) as file:
            while not self._parts or self.size < source.size:
                number = len(self._parts) + 1
                self.send(number, file.read(part_size(number)) or b"")

    def load(self) -> None:
        """Fetch the list of parts. Raises FileNotFoundError if the upload is not open."""
        page: dict[str, int] = {}
        while True:
            answer = self.store.ask("list_parts", **self._names, **page)
            for part in answer.get("Parts", ()):
                self._parts[part["PartNumber"]] = part["ETag"], part["Size"]
            if not answer.get("IsTruncated"):
                return
            page = {"PartNumberMarker": answer["NextPartNumberMarker"]}

    def complete(self) -> None:
        """Raises FileNotFoundError if the upload was aborted, and perhaps if already completed."""
        if not self._parts:
            self.load()
        parts = [{"PartNumber": n, "ETag": tag} for n, (tag, _) in sorted(self._parts.items())]
        try:
            done = self.store.ask(
                "complete_multipart_upload", **self._names, MultipartUpload={"Parts": parts}
            )
        except OSError:
            # Ceph reports a closed upload as an internal error; this raises the right one.
            self.load()
            raise
        self._version = done.get("ETag", "").strip('"')

    def made(self, file: Entry) -> bool:
        """Whether this upload created the object that is now at its location."""
        if file.version == self._version:
            return True
        with suppress(FileNotFoundError):
            found = self.store.ask("head_object", Key=self._names["Key"])["Metadata"]
            return self._tag in found.values()
        return False

    def abort(self) -> None:
        with suppress(FileNotFoundError):
            self.store.ask("abort_multipart_upload", **self._names)


class UploadWriter(io.RawIOBase):
    """A file that uploads each part while the next one fills.

    On closing, it calls `whole` with the content if that is smaller than one part. Otherwise it
    calls `finish` with the upload that `begin` returned.
    """

    def __init__(
        self,
        begin: Callable[[], Upload],
        whole: Callable[[bytes], None],
        finish: Callable[[Upload], None],
    ) -> None:
        self._begin, self._whole, self._finish = begin, whole, finish
        self._buffer = bytearray()
        self._size = self._parts = 0
        self._upload: Upload | None = None
        self._backlog = Backlog(IN_FLIGHT // FIRST_PART, IN_FLIGHT)

    def __del__(self) -> None:
        """Do nothing. Closing here, as other files do, would store a partial file."""

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        self._size += (count := len(rest))
        while rest:
            room = part_size(self._parts + 1) - len(self._buffer)
            self._buffer += rest[:room]
            if len(rest) >= room:
                self._send()
            rest = rest[room:]
        return count

    def _send(self) -> None:
        self._upload = self._upload or self._begin()
        part, self._buffer, self._parts = self._buffer, bytearray(), self._parts + 1
        self._backlog.add(partial(self._upload.send, self._parts, part), len(part))

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        if self._upload is None:
            self._whole(bytes(self._buffer))
            return
        try:
            if self._buffer:
                self._send()
            self._backlog.finish()
            self._finish(self._upload)
        except BaseException:
            self._backlog.abandon()
            with suppress(OSError):
                self._upload.abort()
            raise
