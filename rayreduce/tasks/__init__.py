"""One attempt, from start to end. Nothing here knows of Ray or of the scheduler.

The path of a record, by module:

    plan      InputFormat -> splits -> maps
    map       reading -> mapper -> combiner -> partitioner -> spills, cut into segments
    reduce    segments -> sort and merge -> groups -> reducer -> writing
    commit    the winning attempts' files -> the output folder

`roles` and `calls` adapt each kind of user code to one shape, and `package` carries it here,
with the help of `code`. `resume` keeps what has finished, for a later run.
"""

from rayreduce.tasks.commit import run_abort, run_commit
from rayreduce.tasks.exceptions import pickled_exception
from rayreduce.tasks.failures import describe_failure
from rayreduce.tasks.map import run_map
from rayreduce.tasks.plan import keep_part, run_plan
from rayreduce.tasks.reduce import run_reduce

__all__ = [
    "describe_failure",
    "keep_part",
    "pickled_exception",
    "run_abort",
    "run_commit",
    "run_map",
    "run_plan",
    "run_reduce",
]
