"""Jobs and pipelines, and the three ways to run them."""

import os
import secrets
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

from rayreduce import session
from rayreduce.api import starting
from rayreduce.api.handle import JobHandle
from rayreduce.api.memory.pairs import RehearsedPairs
from rayreduce.api.result import JobResult
from rayreduce.api.sizing import check_sources, is_large
from rayreduce.api.sources import Inputs, find_sources
from rayreduce.api.temporary import TemporaryOutput, for_cluster
from rayreduce.errors import RayReduceError, brief, shown
from rayreduce.formats.protocols import OutputFormat
from rayreduce.formats.record_file import RecordOutput
from rayreduce.fs.uris import absolute_output, is_local
from rayreduce.spec.job import JobSpec, Location
from rayreduce.spec.partitioners import HashPartitioner, RangePartitioner
from rayreduce.spec.program import Overwrite, Program, Route, Source
from rayreduce.spec.roles import Transform
from rayreduce.spec.work import Submission
from rayreduce.tasks.commit import check_output
from rayreduce.tasks.package import pack
from rayreduce.tasks.resume.digest import Digester

Runner = Literal["auto", "ray", "inline"]


class Runnable(ABC):
    """The methods that `Job` and `Pipeline` share."""

    params: tuple[tuple[str, str], ...] = ()
    """The parameters that `rayreduce run` built the job from. A resume must use the same ones."""

    name: str | None

    @property
    @abstractmethod
    def jobs(self) -> tuple["Job", ...]: ...

    @property
    @abstractmethod
    def title(self) -> str: ...

    def run(
        self,
        input: Inputs,
        output: Location | None = None,
        overwrite: Overwrite = False,
        runner: Runner = "auto",
        address: str | None = None,
        *,
        profile: bool = False,
        resume: bool = False,
    ) -> JobResult:
        """Run the job to its end and return the result. Raises `JobFailed` if it fails.

        `input` is a path, a glob, a URI, a table, an earlier result, or a list of these.

        `output` is the folder to write. Without one, the records keep their Python types and are
        stored for as long as you keep the result.

        `overwrite=True` replaces an earlier job's output. `overwrite="partitions"` replaces only
        those partitions of a table that this job writes.

        `runner="inline"` runs the job in this process, one task at a time. `"auto"` does the same
        if there is no cluster and each stage has only one map and one reduce. Otherwise the job
        runs on the Ray at `address` or RAY_ADDRESS, or else on a local Ray, which stays up for
        later jobs.

        `profile=True` puts the slowest lines of your code in `result.profile`.

        `resume=True` reuses the work that an earlier, unfinished run on this output completed.
        """
        submission, runner = self._prepare(
            input, output, overwrite, resume, runner, address, profile
        )
        if runner == "ray":
            return starting.on_ray(submission, address, detach=False).result()
        return self._start_inline(submission, runner, on_this_thread=True).result()

    def submit(
        self,
        input: Inputs,
        output: Location | None = None,
        overwrite: Overwrite = False,
        runner: Runner = "auto",
        address: str | None = None,
        detach: bool = False,
        *,
        profile: bool = False,
        resume: bool = False,
    ) -> JobHandle:
        """Start the job and return a handle at once. It takes the same arguments as `run`.

        With `detach=True` the job runs on a cluster, and keeps running after this process exits.
        """
        runner = "ray" if detach and runner == "auto" else runner
        submission, runner = self._prepare(
            input, output, overwrite, resume, runner, address, profile, detach
        )
        if runner == "ray":
            return starting.on_ray(submission, address, detach)
        if detach:
            raise RayReduceError("An inline job runs in this process, so it cannot be detached.")
        return self._start_inline(submission, runner, on_this_thread=False)

    def apply(
        self, pairs: Iterable[tuple[Any, Any]], *more: Iterable[tuple[Any, Any]]
    ) -> list[tuple[Any, Any]]:
        """Run the job on `(key, value)` pairs and return the output pairs. For unit tests.

        It runs in this process, with the input cut into several splits. Each argument is one input.
        """
        sources = tuple(
            Source("the pairs", Route(RehearsedPairs(each), self.jobs[0].mapper, number))
            for number, each in enumerate((pairs, *more))
        )
        return self._try_out(self.jobs, sources, rehearsal=True)

    def preview(self, input: Inputs, records: int = 1000) -> list[tuple[Any, Any]]:
        """Run the job on the first `records` records of `input`, and return the output pairs.

        It runs in this process and writes no output. Inputs that differ in format or mapper, and
        the separate inputs of a cogroup, each contribute that many records.
        """
        if type(records) is bool or not isinstance(records, Integral) or records < 1:
            raise RayReduceError(f"records must be a number, 1 or more, not {brief(records)}.")
        found = find_sources(input, self.jobs[0], int(records))
        jobs = tuple(map(_for_preview, self.jobs))
        return self._try_out(jobs, found.sources, first_records=int(records))

    def _try_out(
        self, jobs: tuple["Job", ...], sources: tuple[Source, ...], **options: Any
    ) -> list[tuple[Any, Any]]:
        jobs = tuple(replace(job, max_attempts=1) for job in _keeping_types(jobs))
        with tempfile.TemporaryDirectory(prefix="rayreduce-") as folder:
            program = Program(_new_id(), jobs, sources, os.path.join(folder, "output"), **options)
            submission = replace(self._submission(program), recorded=False)
            handle = self._start_inline(submission, "inline", on_this_thread=True)
            return list(handle.result().records())

    def _start_inline(
        self, submission: Submission, runner: Runner, *, on_this_thread: bool
    ) -> JobHandle:
        may_move = runner == "auto" and session.can_use_ray()
        reducers = tuple(job.reducers for job in self.jobs) if may_move else None
        return starting.inline(submission, reducers, on_this_thread=on_this_thread)

    def _prepare(
        self,
        input: Inputs,
        output: Location | None,
        overwrite: Overwrite,
        resume: bool,
        runner: Runner,
        address: str | None,
        profile: bool,
        detach: bool = False,
    ) -> tuple[Submission, Runner]:
        """Build the submission and choose its runner. It stays "auto" if the job may be tiny."""
        if runner not in ("auto", "ray", "inline"):
            raise RayReduceError(f'runner must be "auto", "ray" or "inline", not {runner!r}.')
        self._check_output(output, overwrite, resume)
        sources, held = find_sources(input, self.jobs[0])
        if detach and (held or output is None):
            raise RayReduceError(
                "A detached job outlives this process, and a result with no output does not. "
                "Give an output to the job, and to each job whose result it reads."
            )
        name, jobs = _new_id(), self.jobs
        if address:
            session.connect(address)  # before any rrfs:// location is looked up
        if runner != "inline" and has_cluster():
            sources = for_cluster(sources, held)
        resumable = output is not None
        if output is None:
            on_cluster = has_cluster() and (runner != "inline" or session.current())
            held.append(TemporaryOutput(name, session.connect() if on_cluster else None))
            jobs, output = _keeping_types(jobs), held[-1].location
        output, title = absolute_output(output), self.name or _script_name()
        program = Program(name, jobs, sources, output, overwrite, bool(resume), title, self.params)
        submission = replace(self._submission(program, detach, resumable), profile=profile)
        submission.references.update({each.job: each for each in held})
        if runner == "inline" and submission.runtime_env:
            raise RayReduceError('A runtime_env needs Ray. Use runner="ray", or leave it out.')
        if runner == "inline" or has_cluster():
            return submission, "inline" if runner == "inline" else "ray"
        may_be_inline = runner == "auto" and not submission.runtime_env
        may_be_inline &= not any(
            (job.reducers or 0) > 1 or job.map_resources or job.reduce_resources
            for job in self.jobs
        )
        try:
            check_output(program)  # report simple mistakes without waiting for Ray to start
            if may_be_inline:
                return submission, "ray" if is_large(program.stage(0)) else "auto"
            if not session.current():
                check_sources(program.stage(0))
            return submission, "ray"
        except (ConnectionError, PermissionError) as error:
            raise RayReduceError(str(error)) from error

    def _check_output(self, output: Location | None, overwrite: Overwrite, resume: bool) -> None:
        if isinstance(overwrite, str) and overwrite != "partitions":
            raise RayReduceError(
                f'overwrite must be True, False or "partitions", not {overwrite!r}.'
            )
        if output is None and (resume or overwrite == "partitions"):
            raise RayReduceError(
                f"{'resume' if resume else 'overwrite'} needs an output. Name one."
            )
        if overwrite == "partitions" and not getattr(
            self.jobs[-1].output_format, "partition_by", ()
        ):
            raise RayReduceError(
                'overwrite="partitions" needs an output format that has partition_by=, such as '
                'rr.ParquetOutput(partition_by=["day"]).'
            )

    def _submission(
        self, program: Program, detach: bool = False, resumable: bool = False
    ) -> Submission:
        for number, job in enumerate(self.jobs):
            job.check_inputs(1 + max(route.input for route in program.stage(number).routes))
        environments = [dict(job.runtime_env) for job in self.jobs if job.runtime_env]
        if any(each != environments[0] for each in environments):
            raise RayReduceError("A pipeline's jobs share their slots: give them one runtime_env.")
        roles: list[object] = [source.route.mapper for source in program.sources]
        roles += (role for job in self.jobs for role in (job.mapper, job.combiner, job.reducer))
        package, references = pack(program, detached=detach, resumable=resumable)
        files = [source.location for source in program.sources if source.route.reads_files]
        return Submission(
            id=program.id,
            name=self.name or _script_name() or self.title,
            locations=tuple(each for each in (*files, program.output) if not is_local(each)),
            inputs=tuple(source.title for source in program.sources),
            output=shown(program.output),
            stages=tuple(job.settings() for job in program.jobs),
            package=package,
            references=references,
            runtime_env=environments[0] if environments else None,
            secrets=tuple(set(_command_secrets(roles))),
        )


@dataclass(frozen=True)
class Job(JobSpec, Runnable):
    """A MapReduce job: a mapper and a reducer, with their settings.

    `mapper(key, value)` and `reducer(key, values)` each yield `(key, value)` pairs. Start the job
    with `run` or `submit`, and test it with `apply` or `preview`. docs/reference.md describes every
    setting.
    """

    @property
    def jobs(self) -> tuple["Job", ...]:
        return (self,)


class Pipeline(Runnable):
    """Several jobs that run one after another and commit their output together.

    Each job reads the records of the one before it, with their types unchanged.
    """

    def __init__(self, *jobs: Runnable, name: str | None = None) -> None:
        if not jobs or not all(isinstance(job, Runnable) for job in jobs):
            raise RayReduceError(f"A Pipeline takes one or more jobs, not {brief(jobs)}.")
        self._jobs, self.name = tuple(job for each in jobs for job in each.jobs), name
        _check_shared_outputs(self._jobs)

    @property
    def jobs(self) -> tuple[Job, ...]:
        return self._jobs

    @property
    def title(self) -> str:
        return self.name or " | ".join(job.title for job in self._jobs)


def _script_name() -> str | None:
    """The running script's name. None in a notebook, at a prompt or in an installed command."""
    path = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    name, extension = os.path.splitext(os.path.basename(path))
    return name if extension == ".py" and name != "__main__" else None


def _check_shared_outputs(jobs: Iterable[Job]) -> None:
    """Stages that name the same output write to it together, so they must agree on its format."""
    first: dict[str, tuple[str, OutputFormat]] = {}
    for name, format in (named for job in jobs for named in (job.outputs or {}).items()):
        known, other = first.setdefault(name.lower(), (name, format))
        is_alike = other is format or Digester().digest(other) == Digester().digest(format)
        if known != name or not is_alike:
            raise RayReduceError(
                f"Two stages have an output called {name}, and they differ. Give both the same "
                "name and format, or each a name of its own."
            )


def _command_secrets(roles: Iterable[object]) -> Iterator[str]:
    """The secrets of piped commands, including commands wrapped in another transform."""
    for role in roles:
        if isinstance(role, Transform):
            yield from getattr(role, "given_secrets", set)()
            yield from _command_secrets(vars(role).values())


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


def has_cluster() -> bool:
    if connection := session.current():
        return not connection.embedded
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def _for_preview(job: Job) -> Job:
    """The job with a single reduce, unless the user's own partitioner may need more."""
    is_ours = job.partitioner is None or isinstance(
        job.partitioner, HashPartitioner | RangePartitioner
    )
    return replace(job, reducers=1) if job.reducers != 0 and is_ours else job


def _keeping_types(jobs: tuple[Job, ...]) -> tuple[Job, ...]:
    return (*jobs[:-1], replace(jobs[-1], output_format=RecordOutput()))
