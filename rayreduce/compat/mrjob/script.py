"""Running a user's script so that its MRJob takes our runner."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rayreduce.compat.mrjob.task import import_mrjob, run_as_main
from rayreduce.errors import RayReduceError

if TYPE_CHECKING:
    from rayreduce.compat.mrjob.runner import Execute


def run_script(script: str, arguments: Sequence[str], execute: "Execute", is_shared: bool) -> None:
    """Run `python script arguments` in this process, with each job's runner calling `execute`."""
    if importlib.util.find_spec("mrjob") is None:
        raise RayReduceError("mrjob is not installed. Run: pip install 'rayreduce[mrjob]'")
    import_mrjob("mrjob.job", "mrjob.bin")
    from mrjob.job import MRJob

    from rayreduce.compat.mrjob.runner import Runner

    made: list[Any] = []

    def make_runner(job: MRJob) -> Runner:
        made.append(job)
        return Runner(job, execute, is_shared=is_shared)

    main = sys.modules["__main__"]
    saved = sys.argv, sys.path[:], MRJob.make_runner, MRJob._runner_class
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    MRJob.make_runner, MRJob._runner_class = make_runner, lambda _: Runner
    try:
        run_as_main(os.path.abspath(script))
    finally:
        sys.argv, sys.path[:], MRJob.make_runner, MRJob._runner_class = saved
        sys.modules["__main__"] = main
    if not made and not {"--mapper", "--combiner", "--reducer"} & set(arguments):
        raise RayReduceError(
            f"{script} started no job. End it with: if __name__ == '__main__': YourJob.run()"
        )
