"""The runner that mrjob is given in place of its own.

mrjob still parses the options, reads mrjob.conf, names the files and builds each command line.
"""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mrjob.bin import MRJobBinRunner
from mrjob.conf import combine_jobconfs
from mrjob.job import MRJob
from mrjob.logs.counters import _format_counters

from rayreduce.api.job import Pipeline
from rayreduce.api.result import JobResult
from rayreduce.compat.mrjob import task
from rayreduce.compat.mrjob.filesystem import filesystem
from rayreduce.compat.mrjob.steps import PYTHON, TASK, Plan, Step
from rayreduce.compat.reporter import reported
from rayreduce.compat.streaming.properties import Properties
from rayreduce.compat.streaming.settings import COMPARATOR
from rayreduce.compat.streaming.shipping import Shipment
from rayreduce.context import Counters
from rayreduce.errors import RayReduceError
from rayreduce.formats.finding import list_files
from rayreduce.formats.streams import create_file, open_file
from rayreduce.fs.listing import stat
from rayreduce.fs.stores import store_of
from rayreduce.fs.uris import absolute, join, without_secrets
from rayreduce.scheduler.status import StageStatus
from rayreduce.sizes import MiB

Execute = Callable[[Pipeline, list[str], str], JobResult]

log = logging.getLogger("mrjob.rayreduce")  # under mrjob's, so that -q and -v apply


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


for _name in ("mrjob.job", "mrjob.runner"):  # these loggers print the output's URI
    logging.getLogger(_name).addFilter(_hide_secrets)


_ROLES = ("mapper", "combiner", "reducer")
_SHUFFLE_SETTINGS = (COMPARATOR, "mapreduce.job.reduces", "stream.num.map.output.key.fields")


class Runner(MRJobBinRunner):  # type: ignore[misc]
    alias = "local"
    OPT_NAMES = MRJobBinRunner.OPT_NAMES | {
        "hadoop_extra_args",
        "hadoop_version",
        "num_cores",
        "sort_bin",
    }
    _STEP_TYPES = frozenset({"streaming"})
    _output_dir: str | None

    def __init__(self, job: MRJob, execute: Execute, *, is_shared: bool) -> None:
        """With `is_shared`, temporary files go where every node of a cluster can reach them."""
        self.alias = job.options.runner or "local"  # the section of mrjob.conf that applies
        if self.alias not in ("inline", "local", "hadoop"):
            raise RayReduceError(
                f"-r {self.alias} is not supported. Leave it out, and to use a cluster put "
                "--address before the script."
            )
        self._job, self._execute, self._is_shared = job, execute, is_shared
        self._counters: list[Counters] = []
        super().__init__(**job._runner_kwargs())

    @cached_property
    def fs(self) -> Any:
        return filesystem()

    def counters(self) -> list[Counters]:
        return self._counters

    def get_hadoop_version(self) -> str | None:
        return self._opts["hadoop_version"]  # type: ignore[no-any-return]

    def cat_output(self) -> Iterator[bytes]:
        files = list_files(absolute(self.get_output_dir()), side_files=True)
        for number, (file, _) in enumerate(files):
            if number:
                yield b""  # tells mrjob that a file has ended, even without a newline
            with open_file(file.location) as content:
                yield from iter(partial(content.read, MiB), b"")

    def _check_step(self, step: dict[str, Any], step_num: int) -> None:
        if step["type"] != "streaming":
            raise RayReduceError(
                f"Step {step_num + 1} is a {step['type']} step, which is not supported. "
                "Only MRStep is: run this one by itself, with Spark or Hadoop."
            )
        super()._check_step(step, step_num)

    def _run(self) -> None:
        if self._step_output_dir:
            raise RayReduceError(
                "--step-output-dir is not supported: only the last step's is kept."
            )
        if self.alias == "hadoop" and self._opts["hadoop_extra_args"]:
            raise RayReduceError(
                "--hadoop-args (hadoop_extra_args) is not supported. Set properties with -D, and "
                "classes with PARTITIONER, HADOOP_INPUT_FORMAT and HADOOP_OUTPUT_FORMAT."
            )
        self._create_setup_wrapper_scripts()
        steps = [self._step(number) for number in range(self._num_steps())]
        plan = Plan(
            name=self._label(),
            steps=steps,
            sources=[self._source(path) for path in self._input_paths],
            shipment=self._shipment(),
            sorts_values=bool(self._sort_values),
            input_format=self._hadoop_input_format,
            output_format=self._hadoop_output_format,
            as_hadoop=self.alias == "hadoop",
        )
        jobs = plan.jobs()
        for note in dict.fromkeys(note for step in steps for note in step.properties.notes):
            log.warning(note)
        self._output_dir = self._output_dir or join(self._scratch, "output")
        pipeline = Pipeline(*chain.from_iterable(jobs), name=plan.name)
        stages = iter(self._execute(pipeline, list(plan.sources), self._output_dir).stages)
        for step in jobs:
            self._counters.append(_users_counters(islice(stages, len(step))))
            if self._counters[-1]:
                log.info("%s", _format_counters(self._counters[-1]))

    def _step(self, number: int) -> Step:
        step = self._get_step(number)
        roles = [role for role in _ROLES if role in step]
        env = {
            **self._cmdenv(),
            task.CLASS: type(self._job).__name__,
            task.ORIGINAL: os.path.abspath(self._script_path),
        }
        if self._mapper_can_combine(step):
            roles.remove("combiner")
            env[task.COMBINES] = "1"
        jobconf = self._jobconf_for_step(number)
        properties, partitioner = Properties(jobconf.items()), self._partitioner
        if self._sort_values and (partitioner or any(n in properties for n in _SHUFFLE_SETTINGS)):
            # These settings assume Hadoop, where mrjob sorts values by making them a key field.
            properties = Properties(
                combine_jobconfs(super()._sort_values_jobconf(), jobconf).items()
            )
            partitioner = partitioner or self._sort_values_partitioner()
        return Step(
            {role: self._substep_args(number, role) for role in roles},
            properties,
            partitioner,
            env,
            is_raw=bool(step.get("input_manifest")),
        )

    def _mapper_can_combine(self, step: dict[str, Any]) -> bool:
        plumbing = ("run_mapper", "run_combiner", "combine_pairs", "_wrap_protocols")
        return (
            step.get("combiner") == {"type": "script"}
            and step["mapper"]["type"] == "script"
            and all(getattr(type(self._job), name) is getattr(MRJob, name) for name in plumbing)
        )

    def _shipment(self) -> Shipment:
        shipment = Shipment()
        shipment.add(task.__file__, TASK)
        for kind in ("file", "archive"):
            for name, path in self._working_dir_mgr.name_to_path(kind).items():
                shipment.add(absolute(path), name, unpack=kind == "archive")
        for path in _modules_beside(self._script_path):
            if not shipment.holds(path.name):
                shipment.add(str(path))
        return shipment

    def _source(self, path: str) -> str:
        return self._saved_stdin if path == "-" else absolute(path)

    @cached_property
    def _saved_stdin(self) -> str:
        log.info("reading from STDIN")
        with create_file(location := join(self._scratch, "STDIN")) as file:
            if hasattr(self._stdin, "read"):
                shutil.copyfileobj(self._stdin, file)
            else:  # a list of lines, from sandbox()
                file.writelines(line.removesuffix(b"\n") + b"\n" for line in self._stdin)
        return location

    @property
    def _scratch(self) -> str:
        return f"rrfs:///tmp/{self._job_key}" if self._is_shared else self._get_local_tmp_dir()

    def _cleanup_hadoop_tmp(self) -> None:
        if self._is_shared and stat(self._scratch):
            store_of(self._scratch).delete_tree(self._scratch)

    @classmethod
    def _default_opts(cls) -> dict[str, Any]:
        # The temporary folder holds no logs to keep.
        return {**super()._default_opts(), "cleanup_on_failure": ["ALL"]}

    def _default_python_bin(self, local: bool = False) -> list[str]:
        return ["python3"]

    def _task_python_bin(self) -> list[str]:
        return [*(self._opts["task_python_bin"] or self._opts["python_bin"] or [PYTHON]), TASK]

    def _default_sh_bin(self) -> list[str]:
        return ["/bin/sh", "-e"]

    # These overrides switch off work that our job does by itself.

    def _script_args_for_step(self, step_num: int, mrc: str, input_manifest: bool = False) -> Any:
        return super()._script_args_for_step(step_num, mrc)

    def _uses_input_manifest(self) -> bool:
        return False

    def _check_input_paths(self) -> None:
        pass

    def _sort_values_jobconf(self) -> dict[str, str]:
        return {}

    def _bootstrap_mrjob(self) -> bool:
        return bool(
            self._opts["bootstrap_mrjob"]
            or self._opts["python_bin"]
            or self._opts["task_python_bin"]
        )


def _users_counters(stages: Iterable[StageStatus]) -> Counters:
    totals: Counters = {}
    for stage in stages:
        for group, values in reported(stage.counters).items():
            for name, value in values.items():
                totals.setdefault(group, {})[name] = totals.get(group, {}).get(name, 0) + value
    return totals


def _modules_beside(script: str) -> Iterator[Path]:
    """The modules and packages that have been imported from the script's folder."""
    folder = Path(script).resolve().parent
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and name.partition(".")[0] not in ("mrjob", "rayreduce"):
            top = name.partition(".")[0]
            for path in (folder / f"{top}.py", folder / top):
                if Path(file).is_relative_to(path):
                    yield path
