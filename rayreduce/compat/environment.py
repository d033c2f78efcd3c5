"""The environment variables that Hadoop gives a script."""

import os
import re
from collections.abc import Mapping

from rayreduce.context import TaskContext
from rayreduce.fs.uris import is_local

_OLD_NAMES = {
    "mapreduce.job.id": "mapred.job.id",
    "mapreduce.job.local.dir": "job.local.dir",
    "mapreduce.job.reduces": "mapred.reduce.tasks",
    "mapreduce.map.input.file": "map.input.file",
    "mapreduce.map.input.length": "map.input.length",
    "mapreduce.map.input.start": "map.input.start",
    "mapreduce.task.attempt.id": "mapred.task.id",
    "mapreduce.task.id": "mapred.tip.id",
    "mapreduce.task.ismap": "mapred.task.is.map",
    "mapreduce.task.output.dir": "mapred.work.output.dir",
    "mapreduce.task.partition": "mapred.task.partition",
}


def inherited() -> dict[str, str]:
    """This process's environment without PYTHONUNBUFFERED, which costs a system call per record."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


def variables(properties: Mapping[str, str]) -> dict[str, str]:
    return {re.sub("[^0-9A-Za-z]", "_", name): value for name, value in properties.items()}


def task_variables(
    task: TaskContext, *, is_map: bool, scratch: str, output: str, file_scheme: str
) -> dict[str, str]:
    name = f"{task.job_id}_{'m' if is_map else 'r'}_{task.partition:06}"
    properties = {
        "mapreduce.job.id": f"job_{task.job_id}",
        "mapreduce.job.local.dir": scratch,
        "mapreduce.job.reduces": str(task.reducers),
        "mapreduce.task.attempt.id": f"attempt_{name}_{task.attempt}",
        "mapreduce.task.id": f"task_{name}",
        "mapreduce.task.ismap": "true" if is_map else "false",
        "mapreduce.task.output.dir": output,
        "mapreduce.task.partition": str(task.partition),
    }
    if is_map and (file := task.input_file):
        properties |= {
            "mapreduce.map.input.file": file_scheme + file if is_local(file) else file,
            "mapreduce.map.input.start": str(getattr(task.split, "start", 0)),
            "mapreduce.map.input.length": str(getattr(task.split, "length", 0)),
        }
    return variables(properties | {_OLD_NAMES[name]: value for name, value in properties.items()})
