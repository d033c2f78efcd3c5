"""Which files of an output folder a commit may replace: those that a job wrote, and no others."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from rayreduce.commit.record import OURS, RECORD, SUCCESS, TEMPORARY, read_record
from rayreduce.errors import RayReduceError
from rayreduce.fs.stores import Entry, store_of
from rayreduce.fs.uris import ancestors, join, name_of

# Files that file browsers and NFS leave in any folder. A commit ignores them.
_IGNORED = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\._.*(?<!\.crc)|\.nfs[0-9a-f]+")
_PART = re.compile(r"part-(?:[mr]-)?\d{5,}(?:-[0-9a-f-]{36}[-.]c\d+)?((?:\.\w+)*)")


def replaceable(output: str, found: Mapping[str, Entry], overwrite: bool) -> dict[str, Entry]:
    """The files among `found` that a commit would replace. Raises an error if it may not."""
    files = {}
    for name, entry in sorted(found.items()):
        first, _, rest = name.partition("/")
        if _IGNORED.fullmatch(name_of(name)):
            continue
        if first == TEMPORARY and rest and not OURS.fullmatch(other := rest.partition("/")[0]):
            raise RayReduceError(
                f"The output {output} holds {TEMPORARY}/{other}, so another tool is writing there, "
                "or was. Name a new folder, or remove this one yourself."
            )
        if not (first == TEMPORARY and rest) and (entry.is_link or not entry.is_folder):
            files[name] = entry
    if files.keys() == {RECORD}:  # all that `rm OUTPUT/*` leaves behind
        return files
    if files and not overwrite:
        raise RayReduceError(
            f"The output {output} already exists. Name a new folder, or replace an earlier job's "
            "output with overwrite=True (--overwrite)."
        )
    written = read_record(files[RECORD]).files if RECORD in files else _known_by_name(files)
    known = {*written, RECORD, SUCCESS}
    foreign = [name for name, entry in files.items() if entry.is_link or name not in known]
    if foreign or (files and not files.keys() & {RECORD, SUCCESS}):
        why = f"holds {foreign[0]}" if foreign else f"has no {SUCCESS}"
        raise RayReduceError(
            f"The output {output} {why}, and overwrite replaces only an earlier job's output. "
            "Name a new folder, or remove this one yourself."
        )
    return files


def check_rights(output: str, files: Iterable[Entry]) -> None:
    if kept := store_of(output).undeletable(files):
        raise RayReduceError(
            f"The output {output} cannot be replaced: you may not delete "
            f"{kept.location.removeprefix(join(output, ''))}. Name a new folder, or ask its owner."
        )


def _known_by_name(names: Collection[str]) -> set[str]:
    """Recognise a job's files by name, for an output with no record.

    They are parts with one extension, named as Hadoop or Spark would, and their checksum files.
    """
    extensions = {name: part[1] for name in names if (part := _PART.fullmatch(name_of(name)))}
    shortest = min(extensions.values(), key=len, default="")
    parts = {name for name, extension in extensions.items() if extension == shortest}
    places = (name.rpartition("/") for name in (*parts, SUCCESS))
    return parts | {f"{folder}{slash}.{name}.crc" for folder, slash, name in places}


def check_names(names: Collection[str], found: Mapping[str, Entry]) -> None:
    """Refuse new files whose names clash with each other, with a folder or with our own files."""
    for name, count in Counter(names).items():
        if count > 1:
            raise RayReduceError(
                f"Two tasks wrote files of one name, {name}. Put the partition in the name."
            )
    folders = {folder for name in names for folder in ancestors(name)}
    folders |= {name for name, entry in found.items() if entry.is_folder}
    own = (SUCCESS, TEMPORARY, RECORD.partition("/")[0])
    for name in names:
        if name in folders or name.partition("/")[0] in own:
            raise RayReduceError(
                f"A task wrote the file {name}, but the output needs that name for a folder or "
                "for its own marks. Give the file another name."
            )
