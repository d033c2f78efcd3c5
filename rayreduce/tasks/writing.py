"""An attempt's output: a part, named outputs and side files, in folders of its own."""

import gc
import os
import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote

from rayreduce.commit.areas import PARTS, Draft, Staged, area_of
from rayreduce.commit.record import named_folder
from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError
from rayreduce.formats.protocols import OutputFormat, RecordWriter, reconciles
from rayreduce.formats.rejects import RejectsOutput
from rayreduce.formats.streams import copy_files
from rayreduce.fs.uris import address_of, is_local
from rayreduce.records.batch import Batch
from rayreduce.records.weights import bounded
from rayreduce.spec.job import BAD_RECORDS
from rayreduce.spec.program import Program
from rayreduce.tasks.named import NamedOutputs

_SIDE_FILES, _NAMED = "side-", "named-"


def _side_prefix(stage: int, stages: int) -> str:
    """Two stages may give side files the same names, so all but the last have a folder."""
    return "" if stage == stages - 1 else f"_stage-{stage + 1}/"


def as_reported(file: Staged) -> str:
    """A file as a task's report lists it: `size[:upload[:area]]/folder/name`."""
    figures = f"{file.size}:{quote(file.upload, safe='')}:{file.area}".rstrip(":")
    return f"{figures}/{file.source}"


def from_report(text: str, side_prefix: str = "") -> Staged:
    figures, folder, name = text.split("/", 2)
    size, upload, area, *_ = (*figures.split(":"), "", "")
    file = Staged(name, int(size), f"{folder}/{name}", unquote(upload), area)
    if output := output_of(file):
        return file._replace(name=named_folder(output) + name)
    return file._replace(name=side_prefix + name) if folder.startswith(_SIDE_FILES) else file


def output_of(file: Staged) -> str | None:
    """The named output that a file is part of."""
    folder = file.source.partition("/")[0]
    return folder.removeprefix(_NAMED).rpartition("-")[0] if folder.startswith(_NAMED) else None


def parts_and_side_files(
    reported: Iterable[str], stage: int, stages: int
) -> tuple[list[Staged], list[Staged]]:
    """The files of named outputs count as side files."""
    files = [from_report(text, _side_prefix(stage, stages)) for text in reported]
    parts = [file for file in files if file.source.startswith(PARTS)]
    return parts, [file for file in files if not file.source.startswith(PARTS)]


def _opens_its_own_files(format: OutputFormat) -> bool:
    methods = format.writer, getattr(format, "open", format.writer)
    return not all(getattr(each, "__module__", "").startswith("rayreduce.") for each in methods)


def _refuse_open_files(folder: str) -> None:
    """A file that is still open may lack its end. It cannot be closed from here: its writer, such
    as a ZipFile, may have more to add."""
    import psutil

    inside = os.path.join(os.path.realpath(folder), "")

    def left_open() -> list[str]:
        files = psutil.Process().open_files()
        written = (file.path for file in files if getattr(file, "mode", "") != "r")
        return [path.removeprefix(inside) for path in written if path.startswith(inside)]

    if left_open():
        gc.collect()  # which closes those that nothing refers to
        if names := left_open():
            raise RayReduceError(
                f"The task left its side file {names[0]} open, so the file may be incomplete. "
                "Close it in cleanup(), or write it in a `with` block."
            )


class AttemptOutput(ExitStack):
    def __init__(self, program: Program, stage: int, kind: str, context: TaskContext) -> None:
        """`kind` tells a map's files from a reduce's, in a named output."""
        super().__init__()
        self._program, self._stage, self._context = program, stage, context
        self._drafts: dict[str, Draft] = {}
        self._opening = threading.Lock()
        self._local_folders: dict[str, str] = {}
        """The local stand-ins that `_for_users` made, by the real folder."""
        side_prefix = _side_prefix(stage, len(program.jobs))
        self._side_folder: str | None = None
        context.make_folder = partial(self._make_side_folder, side_prefix)
        formats = {**(program.jobs[stage].outputs or {}), BAD_RECORDS: RejectsOutput()}
        context.outputs = self._named = NamedOutputs(formats, self._open_named, context)
        self._kind = kind

    def __exit__(self, *details: Any) -> Any:
        with suppress(Exception):  # named outputs are still open only after a failure
            self._named.close()
        self._context.outputs = None
        return super().__exit__(*details)

    def _folder(self, kind: str, prefix: str | None, is_read_back: bool = False) -> str:
        with self._opening:
            if kind not in self._drafts:
                area = area_of(self._program.output, self._program.id)
                draft = area.draft(kind + secrets.token_hex(8), prefix, is_read_back=is_read_back)
                self._drafts[kind] = self.enter_context(draft)
            return self._drafts[kind].folder

    def _make_side_folder(self, prefix: str) -> str:
        self._side_folder = self._for_users(self._folder(_SIDE_FILES, prefix))
        return self._side_folder

    def _for_users(self, folder: str) -> str:
        """A folder that the user's code can write to.

        Only rayreduce can open a URI that has options. For one of those this is a local folder,
        whose files are copied there at the end.
        """
        if not ((address := address_of(folder)) and address.query):
            return folder
        with self._opening:
            if folder not in self._local_folders:
                made = TemporaryDirectory(prefix="rayreduce-", ignore_cleanup_errors=True)
                self._local_folders[folder] = self.enter_context(made)
            return self._local_folders[folder]

    def _writer(
        self, format: OutputFormat, kind: str, prefix: str | None, name: str
    ) -> RecordWriter:
        folder = self._folder(kind, prefix, reconciles(format))
        if _opens_its_own_files(format):
            folder = self._for_users(folder)
        return format.writer(folder, name)

    def _open_named(self, output: str) -> RecordWriter:
        """Stages share the folder, as do runs that replace partitions, so the name has both."""
        program = self._program
        stage = f"{self._stage + 1:03}-" if len(program.jobs) > 1 else ""
        run = f"{program.id}-" if program.overwrite == "partitions" else ""
        name = f"part-{run}{stage}{self._kind}-{self._context.partition:05}"
        format = self._named.formats[output]
        return self._writer(format, f"{_NAMED}{output}-", named_folder(output), name)

    def write_part(self, format: OutputFormat, batches: Iterator[Batch]) -> None:
        context, is_last = self._context, self._stage == len(self._program.jobs) - 1
        prefix, name = "" if is_last else None, f"part-{context.partition:05}"
        with context.phase("write"), closing(self._writer(format, PARTS, prefix, name)) as writer:
            for batch in batches:
                for piece in bounded(batch, context.memory):
                    writer.write(piece.unmixed())
                    context.tick()

    def files(self) -> tuple[str, ...]:
        with self._context.phase("write"):
            self._named.finish()
            if self._side_folder and is_local(self._side_folder):
                _refuse_open_files(self._side_folder)
            for folder, local_folder in self._local_folders.items():
                copy_files(local_folder, folder)
            return tuple(as_reported(f) for draft in self._drafts.values() for f in draft.files())
