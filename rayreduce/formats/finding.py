"""The files of a job's input. A folder that is known not to be whole is refused."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from rayreduce.commit.record import (
    MANIFEST,
    NAMED,
    OURS,
    RECORD,
    SUCCESS,
    TEMPORARY,
    Record,
    read_record,
)
from rayreduce.errors import RayReduceError
from rayreduce.formats.logged_tables import LOGS, log_of, table_refusal
from rayreduce.fs.listing import Glob, children, is_hidden, would_match
from rayreduce.fs.stores import Entry, store_of
from rayreduce.fs.stores.base import FileChanged
from rayreduce.fs.uris import ancestors, is_local, name_of

_TABLE_FILES = (".parquet", ".orc", ".avro")
_MAX_LISTINGS = 3  # of a folder that changes while it is listed


class InputFile(NamedTuple):
    entry: Entry
    notes: tuple[str, ...] = ()
    """From the record of the job that wrote it."""


def list_files(source: str, *, side_files: bool = False) -> list[InputFile]:
    """In sorted order. Folders are read recursively, and without a job's side files unless asked.

    A job's output is listed twice. If it is the same both times, it was so between them.
    A single file is listed once: it is read at the version that was found, or not at all.
    """
    listing, store = _Listing(source), store_of(source)
    listing.refuse_linked_tables()
    for _ in range(_MAX_LISTINGS):
        with suppress(FileChanged, FileNotFoundError):
            records = listing.records()
            files = store.for_reading(sorted(listing.files.values()))
            later = _Listing(source) if listing.outputs and not listing.is_one_file else listing
            if later is listing or later.state(records) == listing.state(records):
                listing.check_whole(records)
                return listing.chosen(files, records, side_files)
        listing = _Listing(source)
    raise RayReduceError(f"The input {source} keeps changing: a job is writing it. Wait for that.")


class _Listing:
    """One listing of an input, with the marker files of jobs and tables in it and above it."""

    def __init__(self, source: str) -> None:
        self._source, self._store, self._glob = source, store_of(source), Glob(strict=True)
        if not (matches := self._glob.match(source)):
            raise RayReduceError(f"The input {source} matches nothing. Check its path or pattern.")
        self.files = {entry.location: entry for entry in matches if not entry.is_folder}
        self._named = set(self.files)
        self._folders = {entry.location.removesuffix("/") for entry in matches if entry.is_folder}
        self._seen: dict[str, Entry] = {}
        """Every entry that was listed, hidden ones too, by location."""
        for found in self._store.each(self._inside, self._folders):
            for name, entry in found.items():
                self._seen[entry.location] = entry
                if not entry.is_folder and not is_hidden(name):
                    self.files[entry.location] = entry
        self.is_one_file = list(self._named) == [source]
        if self._store.can_list and (not self.is_one_file or name_of(source).startswith("part-")):
            self._look_above(matches, for_tables=not self.is_one_file)
        marked = (location for location in self._seen if location.endswith((RECORD, TEMPORARY)))
        marks = (_folder_of(location, mark) for location in marked for mark in (RECORD, TEMPORARY))
        self.outputs = {folder for folder in marks if folder is not None and self._reads(folder)}

    @staticmethod
    def _inside(folder: str) -> dict[str, Entry]:
        return children(f"{folder}/", recursive=True, strict=True)

    def _reads(self, folder: str) -> bool:
        """Whether this input reads a folder: it is named, or no hidden name leads to it."""
        below = (folder[len(each) + 1 :] for each in ancestors(folder) if each in self._folders)
        return folder in self._folders or not is_hidden(next(below, ""), is_folder=True)

    def _look_above(self, matches: list[Entry], *, for_tables: bool) -> None:
        listed = self._glob.listed
        above = {folder for entry in matches for folder in ancestors(entry.location)}
        marks = [RECORD, f"{TEMPORARY}/"]
        if for_tables and any(location.endswith(_TABLE_FILES) for location in self.files):
            marks += [f"{name}/" for name in LOGS]
        wanted = [
            (folder, mark)
            for folder in (above | listed.keys()).difference(self._folders)
            for mark in marks
            if folder not in listed or any(mark.startswith(f"{n}/") for n, _ in listed[folder])
        ]
        for found in self._store.each(self._marks, wanted):
            self._seen.update((entry.location.removesuffix("/"), entry) for entry in found)
        if for_tables:
            self._refuse_tables()

    def _marks(self, place: tuple[str, str]) -> list[Entry]:
        folder, mark = place
        location, store = f"{folder}/{mark}", self._store
        with suppress(PermissionError):  # one may read a folder and nothing above it
            if entry := store.file(location) if mark == RECORD else store.stat(location):
                inside = children(location) if mark in (f"{TEMPORARY}/", "metadata/") else {}
                return [entry, *inside.values(), *filter(None, [store.file(f"{folder}/{SUCCESS}")])]
        return []

    def _refuse_tables(self) -> None:
        logs = set()
        for location, entry in self._seen.items():
            is_candidate = entry.is_folder or location.endswith(".metadata.json")
            if found := is_candidate and log_of(location + "/" * entry.is_folder):
                logs.add(found)
        for table, log in sorted(logs):
            if any(
                file.startswith(f"{table}/") and not file.startswith(f"{table}/{log}/")
                for file in self.files
            ):
                raise table_refusal(table, log)

    def refuse_linked_tables(self) -> None:
        """A link to a folder may lead into the middle of a table."""
        links = [location for location, e in self._seen.items() if e.is_link and e.is_folder]
        links += [folder for folder in self._folders if is_local(folder) and os.path.islink(folder)]
        if links and any(location.endswith(_TABLE_FILES) for location in self.files):
            for link in links:
                _Listing(os.path.realpath(link))

    def records(self) -> dict[str, Record]:
        files = ((folder, self._seen.get(f"{folder}/{RECORD}")) for folder in self.outputs)
        found = {folder: file for folder, file in files if file}
        return dict(zip(found, self._store.each(read_record, found.values()), strict=True))

    def state(self, records: Mapping[str, Record]) -> object:
        """What a commit would change, for comparing two listings."""
        names = [(folder, [RECORD, SUCCESS]) for folder in sorted(self.outputs)]
        names += [(folder, list(record.files)) for folder, record in records.items()]
        locations = (f"{folder}/{name}" for folder, some in names for name in some)
        found = [self._seen.get(each) or self.files.get(each) for each in locations]
        return found, self._committing()

    def _committing(self) -> set[str]:
        manifests = (e for e in self._seen if e.endswith(MANIFEST) and OURS.fullmatch(name_of(e)))
        return self.outputs & {_folder_of(e.rpartition("/")[0], TEMPORARY) for e in manifests}

    def check_whole(self, records: Mapping[str, Record]) -> None:
        committing = self._committing()
        for folder in sorted(records.keys() | committing):
            if f"{folder}/{SUCCESS}" not in self._seen:
                names = records[folder].files if folder in records else ()
                if folder not in committing and not any(
                    f"{folder}/{n}" in self.files for n in names
                ):
                    continue  # the files were deleted, and only the record is left
                why = "a job's commit to it is under way, or was cut short"
                raise _not_whole(folder, f"it has no {SUCCESS}, so {why}")
            if folder in records:
                self._check_files(folder, records[folder])

    def _recorded(self, folder: str, record: Record) -> Collection[str]:
        """The names in a job's record that this input may read."""
        if self.is_one_file:
            return record.files.keys() & {self._source.removeprefix(f"{folder}/")}
        return record.files

    def _check_files(self, folder: str, record: Record) -> None:
        for name in self._recorded(folder, record):
            location, size = f"{folder}/{name}", record.files[name]
            entry = self.files.get(location)
            if entry and entry.size != size:
                raise _not_whole(folder, f"{name} has {entry.size:,} bytes, not {size:,}")
            is_wanted = name in record.notes_by_part and not self._hides(location)
            if size and not entry and is_wanted and self._lacks(location):
                raise _not_whole(folder, f"{name} is missing")

    def _hides(self, location: str) -> bool:
        return f"/{NAMED}/" in location and not self._reads(location.rpartition("/")[0])

    def _lacks(self, location: str) -> bool:
        if location in self._seen:
            return False
        if not self._folders.isdisjoint(ancestors(location)):
            return True
        return would_match(self._source, location) and not self._store.file(location)

    def chosen(
        self, files: Iterable[Entry], records: Mapping[str, Record], side_files: bool
    ) -> list[InputFile]:
        notes, unwanted = {}, set()
        for folder, record in records.items():
            for name in self._recorded(folder, record):
                if name in record.notes_by_part:
                    notes[f"{folder}/{name}"] = record.notes_by_part[name]
                elif not side_files and f"{folder}/{name}" not in self._named:
                    unwanted.add(f"{folder}/{name}")
        return [
            InputFile(e, notes.get(e.location, ())) for e in files if e.location not in unwanted
        ]


def _folder_of(location: str, mark: str) -> str | None:
    return location[: -len(mark) - 1] if location.endswith(f"/{mark}") else None


def _not_whole(folder: str, why: str) -> RayReduceError:
    return RayReduceError(
        f"{folder} is a job's output, but not the whole of it: {why}. Wait for that job or run it "
        f"again. To read the folder as it stands, delete {RECORD.partition('/')[0]} and "
        f"{TEMPORARY} in it."
    )
