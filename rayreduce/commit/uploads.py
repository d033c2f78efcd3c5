"""Areas on S3. A file waits as an open upload to its final name, and a commit completes it.

The area holds a note of each upload, written before any data, so that whoever discards the area can
abort them all. Listing the uploads instead would need a permission on the whole bucket.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import BinaryIO, cast

from rayreduce.commit.areas import Area, AreaGone, Draft, Staged, Tick
from rayreduce.fs.stores.base import Entry, FileChanged
from rayreduce.fs.stores.s3 import S3Store
from rayreduce.fs.stores.uploads import IN_FLIGHT, Upload, UploadWriter
from rayreduce.fs.threads import REQUESTS, Backlog
from rayreduce.fs.uris import join

_NOTES = "uploads"


class UploadArea(Area):
    store: S3Store

    def __init__(self, output: str, name: str) -> None:
        super().__init__(output, name)
        self._uploads: dict[str, Upload] = {}

    def _note_of(self, token: str) -> str:
        return join(self.folder, _NOTES, hashlib.sha256(token.encode()).hexdigest()[:16])

    def begin(self, location: str) -> Upload:
        upload = Upload.begin(self.store, location)
        note = [location.removeprefix(join(self.output, "")), upload.token]
        self.store.write(self._note_of(upload.token), json.dumps(note).encode())
        self._uploads[upload.token] = upload
        return upload

    def withdraw(self) -> None:
        """Abort the uploads that this object began, and delete their notes."""
        uploads = list(self._uploads.values())
        list(self.store.each(Upload.abort, uploads))
        self.store.delete_all([self._note_of(upload.token) for upload in uploads])

    def copy(self, source: Entry, target: str) -> Upload:
        (upload := self.begin(target)).copy(source)
        return upload

    def move(self, source: str, target: str) -> None:
        if (file := self.store.file(source)) is None:
            raise FileNotFoundError(source)
        self.copy(file, target).complete()
        self.store.delete(source)

    def _upload_of(self, file: Staged) -> Upload:
        upload = Upload(self.store, join(self.output, file.name), file.upload)
        return self._uploads.setdefault(file.upload, upload)

    def discard(self, placed: Collection[Staged] = ()) -> None:
        self.close()
        found = self.store.keys(self.folder)
        self._abort_others(found, placed)
        self.store.delete_all([each.location for each in found])

    def keep_only(self, files: Collection[Staged]) -> None:
        aborted = self._abort_others(self.store.keys(self.folder), files)
        self.store.delete_all([note.location for note in aborted])
        super().keep_only([*files, Staged("", 0, _NOTES)])

    def _abort_others(self, found: Iterable[Entry], files: Collection[Staged]) -> list[Entry]:
        """Abort every upload except those of `files`, and return the aborted ones' notes."""

        def abort(note: Entry) -> None:
            with suppress(FileChanged):  # another process has aborted it
                name, token = json.loads(self.store.read(note))
                Upload(self.store, join(self.output, name), token).abort()

        spared = {self._note_of(file.upload) for file in files}
        folder = join(self.folder, _NOTES, "")
        notes = (each for each in found if each.location.startswith(folder) and each.size)
        list(self.store.each(abort, others := [n for n in notes if n.location not in spared]))
        return others

    def try_out(self) -> None:
        with suppress(FileNotFoundError):  # the area has been discarded, as `write` will find
            self.begin(join(self.folder, "trial")).load()

    def draft(self, name: str, prefix: str | None, *, is_read_back: bool = False) -> Draft:
        return _UploadDraft(self, join(self.folder, name), prefix, is_read_back)

    def write(self, name: str, data: bytes) -> None:
        upload = self.begin(join(self.output, name))
        try:
            upload.send(1, data)
            self.check()
            upload.complete()
        except FileNotFoundError:
            raise AreaGone(self.folder) from None

    def sizes(self, files: Sequence[Staged], tick: Tick) -> list[int | None]:
        def size_of(file: Staged) -> int | None:
            if not file.upload:
                return objects[file]
            try:
                (upload := self._upload_of(file)).load()
            except FileNotFoundError:
                return None
            return upload.size

        plain = [file for file in files if not file.upload]
        objects = dict(zip(plain, super().sizes(plain, tick), strict=True))
        sizes = []
        for size in self.store.each(size_of, files):
            sizes.append(size)
            tick()
        return sizes

    def restage(self, file: Staged, now: Entry) -> Staged:
        upload = self.copy(now, join(self.output, file.name))
        return file._replace(size=now.size, upload=upload.token)

    def _place(self, file: Staged) -> bool:
        try:
            if file.upload:
                self._upload_of(file).complete()
            else:  # from a version 1 manifest
                self.move(join(self.folder, file.source), join(self.output, file.name))
        except FileNotFoundError:
            return False
        return True

    def has_placed(self, file: Staged, found: Entry, old_version: str | None) -> bool:
        return found.size == file.size and (not file.upload or self._upload_of(file).made(found))


class _UploadDraft(Draft):
    """A draft in which a format's files are uploaded straight to their final names.

    An open upload cannot be read. So a file that may be read back, or that the user's own code
    writes, is first stored as an object in the draft. The server then copies it into the upload.
    """

    area: UploadArea

    def __init__(self, area: UploadArea, folder: str, prefix: str | None, read_back: bool) -> None:
        super().__init__(area, folder, prefix or "")
        self._is_published = prefix is not None
        self._is_direct = self._is_published and not read_back
        self._uploads: dict[str, Upload] = {}
        """The uploads, by their files' locations in the draft."""
        self._moved: set[str] = set()
        self._backlog = Backlog(REQUESTS, IN_FLIGHT)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._backlog.abandon()
        if error and self._is_published:
            with suppress(OSError):  # the notes remain, so the job's clean-up aborts them
                self.area.withdraw()
        super().__exit__(kind, error, traceback)

    def _final(self, location: str) -> str:
        return join(self.area.output, self._staged(location, 0).name)

    def create(self, location: str) -> BinaryIO:
        def whole(data: bytes) -> None:
            if not self._is_direct:
                self.area.store.write(location, data)
            if self._is_published:  # sending a small file again is as fast as copying it
                self._backlog.add(partial(send, data), len(data))

        def send(data: bytes) -> None:
            (upload := self.area.begin(self._final(location))).send(1, data)
            keep(upload)

        def keep(upload: Upload) -> None:
            self._uploads[location] = upload

        begin = partial(self.area.begin, self._final(location) if self._is_direct else location)
        finish = keep if self._is_direct else Upload.complete
        return cast(BinaryIO, UploadWriter(begin, whole, finish))

    def move(self, source: str, target: str) -> None:
        self._moved.add(target)
        self.area.move(source, target)

    def files(self) -> list[Staged]:
        def upload_of(file: Entry) -> tuple[str, Upload]:
            sent = None if file.location in self._moved else self._uploads.get(file.location)
            if sent and sent.size == file.size:
                return file.location, sent
            return file.location, self.area.copy(file, self._final(file.location))

        if not self._is_published:
            return super().files()
        store = self.area.store
        found = store.files(self.folder)  # list while the last uploads are still running
        self._backlog.finish()
        uploads = dict(self._uploads) if self._is_direct else {}
        uploads.update(store.each(upload_of, found.values()))
        self.area.check()
        return [self._staged(at, each.size, each.token) for at, each in sorted(uploads.items())]
