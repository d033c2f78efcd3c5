"""One run of a job or a pipeline: its stages, and where each of them reads and writes."""

import re
from dataclasses import dataclass

from rayreduce.formats.protocols import InputFormat, OutputFormat
from rayreduce.formats.record_file import RecordInput, RecordOutput
from rayreduce.formats.text import TextOutput
from rayreduce.fs.uris import join
from rayreduce.spec.job import JobSpec, Role

TEMPORARY = "_temporary"


@dataclass(frozen=True)
class Route:
    """How some of the input is read and mapped."""

    format: InputFormat
    mapper: Role | None

    @property
    def reads_files(self) -> bool:
        return getattr(self.format, "reads_files", True)


@dataclass(frozen=True)
class Source:
    location: str
    route: Route
    classes: tuple[type, ...] = ()
    """Those of the job that wrote it, whose instances its records may hold."""

    @property
    def title(self) -> str:
        """Its location, without what a URL may hold of a password."""
        if "://" not in self.location:
            return self.location
        return re.sub(r"(?<=://).*@|\?\w+=.*", "", self.location, flags=re.DOTALL)


@dataclass(frozen=True)
class Stage:
    job: JobSpec
    sources: tuple[Source, ...]
    output_format: OutputFormat
    destination: str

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
    overwrite: bool = False
    rehearsal: bool = False
    """Whether this is `job.apply`, which tries to expose a faulty combiner."""

    @property
    def staging(self) -> str:
        """The folder that holds all that the run writes until it commits."""
        return join(self.output, TEMPORARY, self.id)

    def handover(self, stage: int) -> str:
        """Where a stage before the last leaves its records for the next."""
        return join(self.staging, f"stage-{stage}")

    def stage(self, number: int) -> Stage:
        job, sources = self.jobs[number], self.sources
        if number > 0:
            sources = (Source(self.handover(number - 1), Route(RecordInput(), job.mapper)),)
        if number < len(self.jobs) - 1:
            return Stage(job, sources, RecordOutput(), self.handover(number))
        return Stage(job, sources, job.output_format or TextOutput(), self.output)
