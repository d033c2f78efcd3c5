"""Whether a node sees a job's plain paths as its driver does.

If it did not, maps would read other files under the same names, and the output would be
scattered over private disks.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rayreduce.errors import RayReduceError
from rayreduce.spec.work import Submission

_SAMPLE = 16  # files of each input


class SampleFile(NamedTuple):
    """A file that a node must find, with this size and time of change, if it shares `location`."""

    location: str
    file: str
    size: int
    modified: int

    @staticmethod
    def of(location: str, file: str) -> "SampleFile":
        with open(file, "rb") as opened:  # opening it makes NFS look again
            found = os.fstat(opened.fileno())
        return SampleFile(location, file, found.st_size, int(found.st_mtime))

    def is_here(self) -> bool:
        with suppress(OSError):
            here = SampleFile.of(self.location, self.file)
            grown = here.size > self.size and here.modified >= self.modified  # as a log does
            return here == self or grown
        return False


@dataclass(frozen=True)
class SharedPaths:
    samples: tuple[SampleFile, ...]
    marker: str | None
    """A file made beside the output as its sample. It goes when the job ends."""

    @staticmethod
    def of(submission: Submission) -> "SharedPaths | None":
        from rayreduce.formats.finding import list_files

        samples = []
        for location in filter(os.path.isabs, submission.inputs):
            with suppress(RayReduceError, OSError):  # the plan will say what is wrong with it
                files = list_files(location)
                sample = files[:: len(files) // _SAMPLE + 1]
                samples += [SampleFile.of(location, file.entry.location) for file in sample]
        marker = None
        if os.path.isabs(output := submission.output):
            folder = next(filter(Path.is_dir, Path(output).parents))
            marker = str(folder / f".rayreduce-{submission.id}.shared")
            try:
                Path(marker).touch()
            except OSError as error:
                raise RayReduceError(f"Cannot write the output {output}: {error}") from error
            samples.append(SampleFile.of(output, marker))
        return SharedPaths(tuple(samples), marker) if samples else None

    def unshared(self) -> str | None:
        """The first location that this node does not share."""
        return next((each.location for each in self.samples if not each.is_here()), None)

    def remove_marker(self) -> None:
        if self.marker:
            with suppress(OSError):
                os.remove(self.marker)


def refusal(location: str, node: str) -> str:
    return (
        f"The node at {node} does not share the path {location} with the driver. Use the block "
        "store (`rayreduce fs put FILES rrfs:///input`, and an output such as rrfs:///output), "
        "a URI such as s3://, or a folder that every node mounts at the same path."
    )
