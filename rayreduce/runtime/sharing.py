"""Whether a node sees a job's plain paths as its driver does, and can reach its stores.

If it did not, maps would read other files under the same names, and the output would be scattered
over private disks. A node uses its own credentials for a store, never the driver's.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rayreduce.errors import RayReduceError, shown
from rayreduce.fs.uris import address_of
from rayreduce.spec.work import Submission

_SAMPLE = 16  # how many files of each input are checked
_MOST_STORES = 16
_REACH_SECONDS = 60  # after this the check is skipped, and the job's tasks find any problem
_REMEMBERED = 1000

_reached: set[object] = set()
"""The stores that this TaskTracker has reached, so that each is checked only once."""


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


class RemoteStore(NamedTuple):
    location: str
    """The job's output, or its first input in that store."""
    endpoint: str
    """The S3 server that the driver's variables name."""
    variables: tuple[str, ...]
    """The names, never the values, of the driver's environment variables for this store."""

    @staticmethod
    def all_of(submission: Submission) -> tuple["RemoteStore", ...]:
        from rayreduce.fs.reaching import own_endpoint
        from rayreduce.fs.stores import variables_for

        found: dict[object, RemoteStore] = {}
        for number, location in enumerate(submission.locations, 1):
            if (address := address_of(location)) and address.scheme != "rrfs":
                store = RemoteStore(location, own_endpoint(), variables_for(address.scheme))
                found.setdefault((address, number == len(submission.locations)), store)
        return tuple(found.values())[-_MOST_STORES:]

    def refusal(self, obstacle: str) -> str:
        ours = f", such as its {', '.join(self.variables)}," if self.variables else ""
        return (
            f"cannot reach {shown(self.location)}. {obstacle.removesuffix('.')}. On a cluster the "
            f"driver's credentials and settings{ours} stay with it. Give every node its own: a "
            "role, a credentials file, or variables that are set before `ray start`."
        )


@dataclass(frozen=True)
class SharedPaths:
    samples: tuple[SampleFile, ...]
    marker: str | None
    """A file created beside the output, for nodes to look for. It is removed when the job ends."""
    stores: tuple[RemoteStore, ...] = ()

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
        stores = RemoteStore.all_of(submission)
        return SharedPaths(tuple(samples), marker, stores) if samples or stores else None

    def unshared(self, runtime_env: Mapping[str, Any]) -> str | None:
        """What this node cannot access and how to fix it, as text to follow "The node at ..."."""
        for sample in self.samples:
            if not sample.is_here():
                return (
                    f"does not share the path {sample.location} with the driver. Use the block "
                    "store (`rayreduce fs put FILES rrfs:///input`, and an output such as "
                    "rrfs:///output), a URI such as s3://, or a folder that every node mounts at "
                    "the same path."
                )
        return _unreached(self.stores, runtime_env)

    def remove_marker(self) -> None:
        if self.marker:
            with suppress(OSError):
                os.remove(self.marker)


def refusal(unshared: str, node: str) -> str:
    return f"The node at {node} {unshared}"


def _unreached(stores: tuple[RemoteStore, ...], runtime_env: Mapping[str, Any]) -> str | None:
    """Why this node cannot reach one of the stores, or None.

    The check runs in a Ray task, so it has the job's `runtime_env` and its imports stay out of the
    TaskTracker.
    """
    import ray

    from rayreduce.runtime.actors import on_node

    env = json.dumps(runtime_env, sort_keys=True)
    keys = {store: (address_of(store.location), store.endpoint, env) for store in stores}
    if not (new := [store for store in stores if keys[store] not in _reached]):
        return None
    options = on_node(ray.get_runtime_context().get_node_id())
    options["runtime_env"] = dict(runtime_env)
    answer = ray.remote(max_calls=1, **options)(_first_refusal).remote(new)
    try:
        refused: str | None = ray.get(answer, timeout=_REACH_SECONDS)
    except ray.exceptions.RayError:
        ray.cancel(answer, force=True)
        return None
    if not refused:
        if len(_reached) > _REMEMBERED:
            _reached.clear()
        _reached.update(keys.values())
    return refused


def _first_refusal(stores: list[RemoteStore]) -> str | None:
    from rayreduce.fs.reaching import obstacle

    for store in stores:
        if found := obstacle(store.location, store.endpoint):
            return store.refusal(found)
    return None
