"""One run of a job or a pipeline: its stages, and where each of them reads and writes."""

import re
from dataclasses import dataclass
from typing import Literal

from rayreduce.commit.record import TEMPORARY
from rayreduce.errors import shown
from rayreduce.formats.handover import Handover, HandoverInput
from rayreduce.formats.protocols import InputFormat, OutputFormat
from rayreduce.formats.record_file import RecordOutput
from rayreduce.formats.rejects import RejectsOutput
from rayreduce.formats.text.plain import TextOutput
from rayreduce.fs.uris import join
from rayreduce.spec.job import BAD_RECORDS, JobSpec, Role

Overwrite = bool | Literal["partitions"]


@dataclass(frozen=True)
class Route:
    """How some of the input is read and mapped."""

    format: InputFormat
    mapper: Role | None
    input: int = 0
    """Which of a cogroup reducer's inputs it feeds."""

    @property
    def reads_files(self) -> bool:
        return getattr(self.format, "reads_files", True)


@dataclass(frozen=True)
class Source:
    location: str
    route: Route
    classes: tuple[type, ...] = ()
    """The classes of the job that wrote it. Its records may hold their instances."""
    written_by: str | None = None
    """If it is a job's result, that job's id. Only that job's files may be read."""
    named: str | None = None
    """The name, if it is one of that job's named outputs."""

    @property
    def title(self) -> str:
        """Its location, with any password removed."""
        if self.route.reads_files or "://" not in self.location:
            return shown(self.location)
        return re.sub(r"(?<=://).*@|\?\w+=.*", "", self.location, flags=re.DOTALL)


@dataclass(frozen=True)
class Stage:
    job: JobSpec
    sources: tuple[Source, ...]
    output_format: OutputFormat
    is_last: bool
    first_records: int | None = None

    @property
    def routes(self) -> list[Route]:
        """The distinct routes, in order of first use."""
        return list({id(source.route): source.route for source in self.sources}.values())

    def describe(self, route: int) -> str:
        return next(s.title for s in self.sources if s.route is self.routes[route])


@dataclass(frozen=True)
class Program:
    id: str
    jobs: tuple[JobSpec, ...]
    sources: tuple[Source, ...]
    output: str
    overwrite: Overwrite = False
    resume: bool = False
    name: str | None = None
    """The name of the pipeline, or of the script that runs it."""
    params: tuple[tuple[str, str], ...] = ()
    """The command-line parameters that the job was built from."""
    rehearsal: bool = False
    """Whether this is `job.apply`, which tries to expose a faulty combiner."""
    first_records: int | None = None
    """For `job.preview`: how many records to read from each of the first stage's routes."""

    @property
    def replaced_partitions(self) -> tuple[str, ...]:
        """The table's partition columns, if the run replaces only the partitions that it writes."""
        columns = getattr(self.jobs[-1].output_format, "partition_by", ())
        return tuple(columns) if self.overwrite == "partitions" else ()

    @property
    def named_outputs(self) -> dict[str, OutputFormat]:
        """The formats of all the stages' named outputs, by name."""
        named = {name: format for job in self.jobs for name, format in (job.outputs or {}).items()}
        return {**named, BAD_RECORDS: RejectsOutput()}

    def handover(self, stage: int) -> str:
        """The location of the list of files that `stage` wrote for the next stage."""
        return join(self.output, TEMPORARY, self.id, Handover.name(stage))

    def stage(self, number: int) -> Stage:
        job, sources = self.jobs[number], self.sources
        limit = None if number else self.first_records
        if number > 0:
            sources = (Source(self.handover(number - 1), Route(HandoverInput(), job.mapper)),)
        if number < len(self.jobs) - 1:
            return Stage(job, sources, RecordOutput(), is_last=False, first_records=limit)
        return Stage(
            job, sources, job.output_format or TextOutput(), is_last=True, first_records=limit
        )
