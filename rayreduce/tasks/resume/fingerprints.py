"""What must be the same for a resume to use an earlier run's work."""

import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from rayreduce.formats.files import FileSplit
from rayreduce.formats.protocols import InputSplit
from rayreduce.fs.stores import Entry, store_of
from rayreduce.spec.job import is_own_role
from rayreduce.spec.program import Program, Route, Stage
from rayreduce.spec.snapshot import Snapshot
from rayreduce.tasks.code import bytecode
from rayreduce.tasks.code.settings import in_effect
from rayreduce.tasks.code.sources import ModuleSource, modules_reached
from rayreduce.tasks.resume.digest import Digester, of_snapshot


class Fingerprint(NamedTuple):
    """The digests by which a resume tells whether a stage has changed."""

    name: str
    """The job's `name`, or else its pipeline's or its script's."""
    roles: str
    """The names of its functions. A changed function with the same name counts as a bug fix."""
    settings: str
    code: str
    """A digest of its code, which must match to reuse the whole stage. The last stage never is."""
    values: str
    """A digest of the broadcasts and parameters, which must match to reuse finished parts."""

    def is_of_same_job(self, other: "Fingerprint") -> bool:
        return self.name == other.name if self.name and other.name else self.roles == other.roles

    def shares_parts_with(self, other: "Fingerprint") -> bool:
        is_alike = self.roles == other.roles and self.settings == other.settings
        return is_alike and self.values == other.values and self.is_of_same_job(other)

    def is_same_as(self, other: "Fingerprint") -> bool:
        return (self.settings, self.code) == (other.settings, other.code)


def fingerprint(
    program: Program,
    number: int,
    files: Mapping[str, Entry],
    sources: dict[str, ModuleSource],
    references: Iterable[Any],
) -> Fingerprint:
    """`files` are the stage's own. `sources` and `references` are those of the whole program."""
    stage = program.stage(number)
    job = stage.job
    roles = [*(route.mapper for route in stage.routes), job.combiner, job.reducer]
    names = dict.fromkeys(_name_of(role) for role in roles if role is not None)
    settings = (
        [_arguments_of(role) if is_own_role(role) else role for role in roles],
        [(route.format, route.input) for route in stage.routes],
        (stage.output_format, job.outputs, program.overwrite == "partitions"),
        (job.partitioner, job.sort_values, job.reducers, job.split_size),
        [(name, entry.size, entry.version) for name, entry in files.items() if not entry.is_folder],
        in_effect(),
    )
    is_for_partitions = program.overwrite == "partitions"
    digest = Digester(with_data=is_for_partitions or not rests_on_map_output(stage)).digest(
        settings
    )
    code = ""
    if not stage.is_last or is_for_partitions:
        limits = job.task_memory, job.max_bad_records, job.runtime_env
        code = _digest_of_code((roles, limits), sources)
    values = [sorted(of_snapshot(each) for each in references if type(each) is Snapshot)]
    # Without names, a fixed lambda cannot be told from a different one.
    if not job.name and "<lambda>" in names:
        values.append([Digester().digest(roles)])
    elif is_for_partitions:  # any value might select the partition, such as the day to process
        values.append([Digester(with_code=False).digest(roles)])
    else:
        (digester := Digester(with_data=False, with_code=False)).digest(roles)
        values.append(digester.arguments_read())
    return Fingerprint(
        job.name or program.name or "",
        " and ".join(names) or "identity",
        digest,
        code,
        Digester().digest((values, sorted(program.params))),
    )


def rests_on_map_output(stage: Stage) -> bool:
    """Whether only the reduces' parts are kept. The maps rerun, and their checksums check input."""
    return stage.is_last and stage.job.reducers != 0


def _arguments_of(role: Any) -> Any:
    return (role.args, role.keywords) if isinstance(role, partial) else None


def _name_of(role: Any) -> str:
    role = getattr(role, "func", role)  # unwrap a partial
    return str(getattr(role, "__name__", type(role).__name__))


def _digest_of_code(subject: object, sources: dict[str, ModuleSource]) -> str:
    """A digest of `subject`, and of the source of modules that it imports only when it runs."""
    digest = (digester := Digester()).digest(subject)
    words = set(bytecode.words_in(" ".join(digester.imports)))
    packages = {name.rpartition(".")[0] for name in sources}
    from_package = any(name[:1] == "." or name in packages for name in digester.imports)
    if from_package or bytecode.imports_by_name(digester.words):  # any word may name a module
        words |= digester.words
    reached = sorted(modules_reached(sources, words))
    return Digester().digest((digest, [sources[name][1:3] for name in reached]))


def digest_of_sources(stage: Stage, first: Fingerprint) -> str:
    """A digest that identifies the input, ignoring its version.

    Files are identified by their names. Any other input also needs the first stage's settings.
    """
    has_names = all(route.reads_files for route in stage.routes)
    return Digester().digest(([each.title for each in stage.sources], has_names or first.settings))


def digest_of_input(stage: Stage, wholes: Iterable[tuple[int, InputSplit]]) -> str:
    if rests_on_map_output(stage):
        return ""
    routes = stage.routes
    return Digester().digest([(n, _version_of(whole, routes[n])) for n, whole in wholes])


def _version_of(whole: InputSplit, route: Route) -> Any:
    if getattr(route.format, "has_versions", False):
        return whole
    file = whole.file if isinstance(whole, FileSplit) else None
    if file is None and route.reads_files:
        with suppress(OSError):
            file = store_of(whole.source).file(whole.source)
    if not (file and (version := store_of(file.location).known_version(file))):
        return secrets.token_hex(16)
    if type(whole) is FileSplit:
        return whole.source, whole.start, whole.length, whole.block_size, whole.notes, version
    return replace(whole, hosts=()) if isinstance(whole, FileSplit) else whole, version
