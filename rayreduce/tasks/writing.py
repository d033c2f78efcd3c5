"""An attempt's output: a part and any side files, in folders that no other attempt knows."""

import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory
from urllib.parse import quote, unquote

from rayreduce.commit.areas import Draft, Staged, area_of
from rayreduce.context import TaskContext
from rayreduce.formats.protocols import OutputFormat, reconciles
from rayreduce.formats.streams import copy_files
from rayreduce.fs.uris import address_of
from rayreduce.records.batch import Batch
from rayreduce.records.weights import bounded
from rayreduce.spec.program import Program

_PARTS, _SIDE_FILES = "attempt-", "side-"


def _side_prefix(program: Program, stage: int) -> str:
    """Two stages may well use the same names, so all but the last have a folder."""
    return "" if stage == len(program.jobs) - 1 else f"_stage-{stage + 1}/"


def parts_and_side_files(
    program: Program, stage: int, reported: Iterable[str]
) -> tuple[list[Staged], list[Staged]]:
    """From what `AttemptOutput.files` gave: for each file, `size[:upload]/folder/name`."""
    parts, side_files = [], []
    for text in reported:
        figures, folder, name = text.split("/", 2)
        size, _, upload = figures.partition(":")
        file = Staged(name, int(size), f"{folder}/{name}", unquote(upload))
        if folder.startswith(_SIDE_FILES):
            side_files.append(file._replace(name=_side_prefix(program, stage) + name))
        else:
            parts.append(file)
    return parts, side_files


def _opens_its_own_files(format: OutputFormat) -> bool:
    methods = format.writer, getattr(format, "open", format.writer)
    return not all(getattr(each, "__module__", "").startswith("rayreduce.") for each in methods)


class AttemptOutput(ExitStack):
    def __init__(self, program: Program, stage: int, context: TaskContext) -> None:
        super().__init__()
        self._program, self._stage, self._context = program, stage, context
        self._drafts: dict[str, Draft] = {}
        self._opening = threading.Lock()
        self._local_folders: dict[str, str] = {}
        """By the folder that each stands for."""
        side_prefix = _side_prefix(program, stage)
        context.make_folder = lambda: self._for_users(self._folder(_SIDE_FILES, side_prefix))

    def _folder(self, kind: str, prefix: str | None, is_read_back: bool = False) -> str:
        with self._opening:
            if kind not in self._drafts:
                area = area_of(self._program.output, self._program.id)
                draft = area.draft(kind + secrets.token_hex(8), prefix, is_read_back=is_read_back)
                self._drafts[kind] = self.enter_context(draft)
            return self._drafts[kind].folder

    def _for_users(self, folder: str) -> str:
        """No other client can open a location that has options, so a local folder stands in."""
        if not ((address := address_of(folder)) and address.query):
            return folder
        with self._opening:
            if folder not in self._local_folders:
                made = TemporaryDirectory(prefix="rayreduce-", ignore_cleanup_errors=True)
                self._local_folders[folder] = self.enter_context(made)
            return self._local_folders[folder]

    def write_part(self, format: OutputFormat, batches: Iterator[Batch]) -> None:
        context, is_last = self._context, self._stage == len(self._program.jobs) - 1
        with context.phase("write"):
            folder = self._folder(_PARTS, "" if is_last else None, reconciles(format))
            if _opens_its_own_files(format):
                folder = self._for_users(folder)
            with closing(format.writer(folder, f"part-{context.partition:05}")) as writer:
                for batch in batches:
                    for piece in bounded(batch, context.memory):
                        writer.write(piece.unmixed())
                        context.tick()

    def files(self) -> tuple[str, ...]:
        with self._context.phase("write"):
            for folder, local_folder in self._local_folders.items():
                copy_files(local_folder, folder)
            return tuple(
                f"{file.size}{file.upload and ':'}{quote(file.upload, safe='')}/{file.source}"
                for draft in self._drafts.values()
                for file in draft.files()
            )
