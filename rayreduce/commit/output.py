"""The commit protocol.

The manifest is the commit point. Until it exists, the old output is untouched. Once it does, the
commit is only ever carried forward: by this attempt, its retry, or the next run on that output.
These are the steps, all under the lock:

1. Delete `_SUCCESS`, and then the old files.
2. Write the new record. It tells a process that takes over that step 1 is done.
3. Move the new files to their names, and check that a listing shows every one of them.
4. Write `_SUCCESS`.
5. Discard the areas of this job and of the jobs that it supersedes, and then the manifest.
"""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from rayreduce.commit.areas import CLAIM, Area, AreaGone, Staged, Tick, area_of
from rayreduce.commit.lock import Lock, cannot_write
from rayreduce.commit.manifest import Manifest, read_manifest
from rayreduce.commit.partitions import SEEN, PartitionedTable, seen_by, superseded_areas
from rayreduce.commit.record import (
    MANIFEST,
    OURS,
    RECORD,
    SUCCESS,
    TEMPORARY,
    Record,
    areas_among,
    read_record,
)
from rayreduce.commit.replacing import check_names, check_rights, replaceable
from rayreduce.errors import JobCancelled, RayReduceError
from rayreduce.fs.stores.base import Entry, FileChanged
from rayreduce.fs.uris import ancestors, join

# A marker in the job's area: the job made the output folder, so an abort may remove it.
_MADE_OUTPUT = "made-output"
_REFUSALS = NotImplementedError, PermissionError, NotADirectoryError, FileExistsError
_REFUSAL_CODES = errno.EROFS, errno.ENOSYS, errno.ENOTSUP

_Result = TypeVar("_Result")


class Output:
    """An output folder, as one attempt of one job sees it."""

    def __init__(
        self, location: str, job: str, tick: Tick = lambda: None, partition_by: Sequence[str] = ()
    ) -> None:
        """With `partition_by`, the job replaces only the partitions that it writes."""
        self.area = area_of(location, job)
        self._location, self._job, self._store, self._tick = location, job, self.area.store, tick
        self._partition_by = partition_by
        self._lock = Lock(location, job, tick)
        self._owes_marker = False

    def check(self, overwrite: bool) -> None:
        """Finish any interrupted commit, and then raise an error if the job may not write here."""
        with self._refusing():
            if self._exists():
                self._locked(lambda *_: self._old(self._listing(), overwrite))

    def begin(self, overwrite: bool) -> list[str]:
        """Check the output and open the job's area. Return the areas of other runs.

        This tries every store operation that the commit will need, so that the job fails early.
        """

        def begin(lock: Area, temporary: dict[str, Entry]) -> list[str]:
            _, table = self._old(self._listing(), overwrite)
            lock.try_out()
            if table:
                lock.write(join(TEMPORARY, self._job, SEEN), table.jobs())
            for name in (_MADE_OUTPUT, CLAIM) if is_new else (CLAIM,):
                lock.write(join(TEMPORARY, self._job, name), b"")
            return [name for name in areas_among(temporary) if name != self._job]

        with self._refusing():
            is_new = not self._exists() and self._store.has_folders
            return self._locked(begin)

    def _old(
        self, found: dict[str, Entry], overwrite: bool
    ) -> tuple[dict[str, Entry], PartitionedTable | None]:
        old = replaceable(self._location, found, overwrite)
        if self._partition_by:
            return old, PartitionedTable(self._location, self._partition_by, old)
        check_rights(self._location, old.values())
        return old, None

    def examples(self, record: Record) -> dict[str | None, str]:
        """An existing part of each output that will stay when `record`'s replace its partitions."""

        def examples(*_: object) -> dict[str | None, str]:
            table = self._old(self._listing(), overwrite=True)[1]
            return table.examples(record) if table else {}

        return self._locked(examples) if self._partition_by else {}

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Turn a store's permanent refusals into errors that end the job without a retry."""
        try:
            yield
        except (NotImplementedError, OSError) as error:
            if isinstance(error, _REFUSALS) or getattr(error, "errno", None) in _REFUSAL_CODES:
                raise cannot_write(self._location, error) from None
            raise

    def is_past_commit_point(self) -> bool:
        return self._job + MANIFEST in self._lock.revoke_earlier() or self._holds_ours()

    def commit(
        self, record: Record, files: Sequence[Staged], overwrite: bool, resumed: Sequence[str] = ()
    ) -> None:
        """Publish `files`, which have been verified. If they are already published, do nothing.

        `resumed` names the areas of the earlier runs whose work this one took over.
        """

        def commit(lock: Area, temporary: dict[str, Entry]) -> bool:
            if self._holds_ours():
                return True
            self.area.check()
            found = self._listing()
            old, table = self._old(found, overwrite)
            check_names([file.name for file in files], found)
            whole, areas = record, areas_among(temporary)
            if table:
                parts = (file for file in files if file.name in record.parts)
                whole = table.after(record, seen_by(self.area, parts))
                areas = sorted({self._job, *resumed, *superseded_areas(record, found)})
                staying = whole.files.keys() - record.files.keys()
                old = {name: entry for name, entry in old.items() if name not in staying}
                check_rights(self._location, old.values())
            # Deleting a key may hide an upload to it that began earlier, so on S3 none is deleted.
            kept = set() if self._store.has_folders else old.keys() & {RECORD, *record.files}
            if table:  # the old record still describes the files that stay
                kept |= old.keys() & {RECORD}
            manifest = Manifest(
                whole,
                files,
                dropped=sorted(old.keys() - kept),
                replaced={name: old[name].version for name in kept},
                areas=areas,
            )
            self._tick()  # the last point at which a cancel takes effect
            lock.write(join(TEMPORARY, self._job + MANIFEST), manifest.encode())
            return self._carry_out(lock, manifest)

        if not self._locked(commit):
            raise AreaGone(self.area.folder)

    def finish(self) -> None:
        """Complete a commit that is past its commit point."""
        if not self._locked(lambda *_: self._holds_ours()):
            raise AreaGone(self.area.folder)

    def abort(self, keeps: Callable[[], bool] = lambda: False) -> bool:
        """Remove what the job wrote, unless `keeps()` says that some is kept for a resume.

        If the job is past its commit point, publish its output instead and return True.
        """
        try:
            if not self._exists():
                return False
        except (RayReduceError, PermissionError):
            # The job was refused for the same reason, and wrote nothing.
            return False
        is_new = self._store.file(join(self.area.folder, _MADE_OUTPUT))
        if self.area.is_open():
            self.area.close()  # first, so that no earlier attempt can still commit
        if self.is_past_commit_point() and self._locked(lambda *_: self._holds_ours()):
            return True
        if self._store.stat(join(self.area.folder, "")) and not keeps():
            self.area.discard()
        self._store.delete_if_empty(join(self._location, TEMPORARY))
        if is_new:
            self._store.delete_if_empty(self._location)
        return False

    def _locked(self, work: Callable[[Area, dict[str, Entry]], _Result]) -> _Result:
        """Call `work` under the lock, after finishing any interrupted commit."""

        def recover_and_work(lock: Area, temporary: dict[str, Entry]) -> _Result:
            for name, entry in temporary.items():
                if OURS.fullmatch(name) and name.endswith(MANIFEST):
                    self._take_over(lock, entry, name.removesuffix(MANIFEST))
            if self._owes_marker:
                self._restore_marker(lock)
            return work(lock, temporary)

        return self._lock.run(recover_and_work)

    def _take_over(self, lock: Area, file: Entry, job: str) -> None:
        try:
            manifest = read_manifest(file, self._location, job)
        except (FileNotFoundError, FileChanged):  # its owner has just deleted it, as its last step
            return
        # The old output is still intact, so drop this commit if its files are not.
        if self._is_marked() and self._recorded_job() != job:
            try:
                area_of(self._location, job).verify(manifest.new, self._progress)
            except RayReduceError:
                self._clean_up(lock, job, [job])
                return
        self._carry_out(lock, manifest)

    def _carry_out(self, lock: Area, manifest: Manifest) -> bool:
        """Apply a manifest, and return whether the output is complete.

        If some files were lost, the output is left without `_SUCCESS`.
        """
        job = manifest.record.job
        area = self.area if job == self._job else area_of(self._location, job)
        if self._recorded_job() != job:
            self._clear(lock, manifest.dropped)
            lock.write(RECORD, manifest.record.encode())
            self._store.share(join(self._location, RECORD).rpartition("/")[0])
        elif self._is_marked():
            self._clean_up(lock, job, manifest.areas, manifest.new)
            return True

        def is_placed(file: Staged) -> bool:
            entry = found.get(file.name)
            return bool(entry and area.has_placed(file, entry, manifest.replaced.get(file.name)))

        area.place(manifest.new, self._progress)
        found = self._store.files(self._location)
        if is_whole := all(self._store.each(is_placed, manifest.new)):
            lock.write(SUCCESS, b"")
        self._clean_up(lock, job, manifest.areas, manifest.new if is_whole else ())
        return is_whole

    def _clear(self, lock: Area, names: Sequence[str]) -> None:
        if marker := self._store.file(join(self._location, SUCCESS)):
            self._owes_marker = not self._store.has_folders
            lock.remove([marker], self._progress)
            self._owes_marker = False
        if names := [name for name in names if name != SUCCESS]:
            found = self._store.files(self._location)
            lock.remove([found[n] for n in names if n in found and n != RECORD], self._progress)
            # Remove the record last, since it shows that a job wrote the other files.
            if RECORD in names and RECORD in found:
                lock.remove([found[RECORD]], self._progress)
            folders = {folder for name in names if name != RECORD for folder in ancestors(name)}
            for folder in sorted(folders, reverse=True):
                self._store.delete_if_empty(join(self._location, folder))

    def _restore_marker(self, lock: Area) -> None:
        """Write `_SUCCESS` again if our delayed delete may have removed a later commit's.

        All such objects are empty, so a conditional delete cannot tell them apart.
        """
        found = self._store.files(self._location)
        if RECORD in found and SUCCESS not in found:
            sizes = {name: entry.size for name, entry in found.items()}
            if read_record(found[RECORD]).files.items() <= sizes.items():
                lock.write(SUCCESS, b"")
        self._owes_marker = False

    def _clean_up(
        self, lock: Area, job: str, areas: Sequence[str], placed: Sequence[Staged] = ()
    ) -> None:
        lock.check()  # if the lock was lost, what we saw may have been another commit in progress
        for name in areas:
            area_of(self._location, name).discard(placed)
            self._progress()
        self._store.delete(join(self._location, TEMPORARY, job + MANIFEST))

    def _exists(self) -> bool:
        if not self._store.can_list:
            raise cannot_write(self._location, "it can only be read")
        if (entry := self._store.stat(self._location)) and not entry.is_folder:
            raise RayReduceError(f"The output {self._location} is a file. Name a new folder.")
        return entry is not None

    def _listing(self) -> dict[str, Entry]:
        return dict(self._store.listing(self._location, True))

    def _is_marked(self) -> bool:
        return self._store.file(join(self._location, SUCCESS)) is not None

    def _record(self) -> Record | None:
        with suppress(FileNotFoundError, FileChanged):
            if file := self._store.file(join(self._location, RECORD)):
                return read_record(file)
        return None

    def _recorded_job(self) -> str | None:
        return record.job if (record := self._record()) else None

    def _holds_ours(self) -> bool:
        commits = record.commits if (record := self._record()) else ()
        return any(each.job == self._job for each in commits) and self._is_marked()

    def _progress(self) -> None:
        with suppress(JobCancelled):  # report progress, but never stop halfway through a commit
            self._tick()
