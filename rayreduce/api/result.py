"""What a finished job gives back."""

import pkgutil
from collections.abc import Mapping
from functools import cached_property, partial

from rayreduce.api.records import NamedOutput, Records
from rayreduce.commit.record import NAMED
from rayreduce.context import Counters, TaskContext
from rayreduce.errors import RayReduceError
from rayreduce.fs.uris import join
from rayreduce.history.diagnosis import Finding, diagnose
from rayreduce.scheduler.status import HotLine, KeyLoad, PartitionLoad, StageStatus
from rayreduce.tasks.package import opened


class _Outputs(dict[str, NamedOutput]):
    def __missing__(self, name: str) -> NamedOutput:
        raise _NoSuchOutput(f"The job has no output called {name!r}. It has: {', '.join(self)}.")


class _NoSuchOutput(RayReduceError, KeyError):
    __str__ = RayReduceError.__str__


class JobResult(Records):
    """A job's figures, and its output. It can be the input of the next job."""

    def __repr__(self) -> str:
        return f"<JobResult {self.id}: {self.status.name} wrote {self.output}>"

    def _repr_html_(self) -> str:
        """What a notebook shows. The pages are a higher layer, so they load by name."""
        return str(pkgutil.resolve_name("rayreduce.web.pages:notebook_summary")(self.status))

    @property
    def state(self) -> str:
        return self.status.state

    @property
    def counters(self) -> Counters:
        """By group, then by name, summed over the stages."""
        return self.status.counters

    @property
    def stages(self) -> tuple[StageStatus, ...]:
        return self.status.stages

    @property
    def heavy_keys(self) -> tuple[KeyLoad, ...]:
        """The keys that brought the last stage's reducers the most records."""
        return self.stages[-1].heavy_keys

    @property
    def heavy_partitions(self) -> tuple[PartitionLoad, ...]:
        return self.stages[-1].heavy_partitions

    @property
    def bad_records(self) -> tuple[str, ...]:
        """A sample of the records that were skipped, each with its file, offset and reason."""
        return tuple(sample for stage in self.stages for sample in stage.bad_records)

    @property
    def diagnosis(self) -> list[Finding]:
        """What the figures say of why the job took its time: each a `fact` and some `advice`."""
        return diagnose(self.status)

    @property
    def profile(self) -> tuple[HotLine, ...]:
        """The slowest lines of the job's own code, if it was run with `profile=True`."""
        return self.status.profile

    @cached_property
    def outputs(self) -> Mapping[str, NamedOutput]:
        """The named outputs, and "bad_records": every skipped record, with its place and reason."""
        if not self._package:
            raise RayReduceError(
                f"Only the process that ran job {self.id} knows its named outputs' formats. Read "
                f"them from {join(self.output, NAMED)}."
            )
        with opened(self._package, len(self.stages) - 1, TaskContext()) as program:
            names = list(program.named_outputs)
        named = partial(NamedOutput, self.status, self._package, self.temporary)
        return _Outputs({name: named(name) for name in names})
