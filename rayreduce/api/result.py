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
    """A finished job's output, counters and statistics. It can be the input of another job."""

    def __repr__(self) -> str:
        return f"<JobResult {self.id}: {self.status.name} wrote {self.output}>"

    def _repr_html_(self) -> str:
        """The summary that a notebook shows. `web` is a higher layer, so it is loaded by name."""
        return str(pkgutil.resolve_name("rayreduce.web.pages:notebook_summary")(self.status))

    @property
    def state(self) -> str:
        return self.status.state

    @property
    def counters(self) -> Counters:
        """The counters as `counters[group][name]`, summed over all stages."""
        return self.status.counters

    @property
    def stages(self) -> tuple[StageStatus, ...]:
        """The status of each stage: one for a job, and one for each job of a pipeline."""
        return self.status.stages

    @property
    def heavy_keys(self) -> tuple[KeyLoad, ...]:
        """The keys with the most records in the last stage's reduces."""
        return self.stages[-1].heavy_keys

    @property
    def heavy_partitions(self) -> tuple[PartitionLoad, ...]:
        """The last stage's ten partitions with the most records, heaviest first."""
        return self.stages[-1].heavy_partitions

    @property
    def bad_records(self) -> tuple[str, ...]:
        """A sample of the records that were skipped, each with its file, offset and reason."""
        return tuple(sample for stage in self.stages for sample in stage.bad_records)

    @property
    def diagnosis(self) -> list[Finding]:
        """Findings that explain where the job's time went. Each has a `fact` and `advice`."""
        return diagnose(self.status)

    @property
    def profile(self) -> tuple[HotLine, ...]:
        """The slowest lines of the job's own code, if it was run with `profile=True`."""
        return self.status.profile

    @cached_property
    def outputs(self) -> Mapping[str, NamedOutput]:
        """The named outputs, by name.

        They include "bad_records", which has every skipped record with its file, offset and reason.
        """
        if not self._package:
            raise RayReduceError(
                f"Only the process that ran job {self.id} knows its named outputs' formats. Read "
                f"them from {join(self.output, NAMED)}."
            )
        with opened(self._package, len(self.stages) - 1, TaskContext()) as program:
            names = list(program.named_outputs)
        named = partial(NamedOutput, self.status, self._package, self.temporary)
        return _Outputs({name: named(name) for name in names})
