"""Beginning a stage, committing it, and aborting a job. `rayreduce.commit` has the protocol."""

import os
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import msgpack

from rayreduce.commit.areas import Area, AreaGone, Staged, Tick, area_of
from rayreduce.commit.output import Output
from rayreduce.commit.record import SUCCESS, Record
from rayreduce.context import TaskContext
from rayreduce.errors import JobCancelled, RayReduceError, shown
from rayreduce.formats.handover import Handover
from rayreduce.formats.protocols import OutputFormat, reconciles
from rayreduce.fs.listing import children, glob, is_hidden, stat
from rayreduce.fs.uris import is_local, join, name_of
from rayreduce.spec.program import Program
from rayreduce.tasks.named import blamed_on
from rayreduce.tasks.package import bare_program, opened
from rayreduce.tasks.resume.fingerprints import Fingerprint
from rayreduce.tasks.resume.kept import REFUSED, read_state
from rayreduce.tasks.resume.leaving import keep_work
from rayreduce.tasks.writing import output_of, parts_and_side_files

_VERIFIED = "verified"  # a file in the job's area, with each part's version from before reconciling
_STAGES_KEPT = 8  # how many finished stages keep their records, in case a resume needs them


def check_output(program: Program) -> None:
    """Refuse an output that the job may not write. First finish any commit that was cut short."""
    _check_apart(program)
    with _explaining_a_late_resume(program):
        _output_of(program, lambda: None).check(bool(program.overwrite))


@contextmanager
def _explaining_a_late_resume(program: Program) -> Iterator[None]:
    """Explain a resume that finds the output complete.

    That happens when a run was killed past its commit point, since the next run finishes its
    commit.
    """
    try:
        yield
    except RayReduceError:
        if program.resume and not program.overwrite and stat(join(program.output, SUCCESS)):
            raise RayReduceError(
                f"There is nothing to resume: the output {program.output} already exists, and is "
                "whole. To run the job again and replace it, add overwrite=True (--overwrite)."
            ) from None
        raise


def _output_of(program: Program, tick: Tick) -> Output:
    return Output(program.output, program.id, tick, program.replaced_partitions)


def _check_apart(program: Program) -> None:
    output = program.output
    follows_links = program.overwrite and is_local(output) and stat(output)
    for source in program.sources:
        if source.route.reads_files and _scheme(source.location) == _scheme(output):
            for match in glob(source.location):
                inside = children(match.location, recursive=True) if follows_links else {}
                links = (e for name, e in inside.items() if e.is_link and not is_hidden(name))
                for entry in (match, *links):
                    _refuse_overlap(entry.location, output)


def _scheme(location: str) -> str:
    return "" if is_local(location) else location.partition(":")[0]


def _refuse_overlap(source: str, output: str) -> None:
    a, b = (join(os.path.realpath(e) if is_local(e) else shown(e), "") for e in (source, output))
    if a.startswith(b) or b.startswith(a):
        raise RayReduceError(
            f"The output {output} overlaps the input {source}. Choose an output folder elsewhere."
        )


def begin_stage(
    program: Program, stage: int, stages: Sequence[Fingerprint], context: TaskContext
) -> list[str]:
    """Prepare for a stage. For the first stage, return the areas of the output's other runs."""
    if stage == 0:
        _check_apart(program)
        with _explaining_a_late_resume(program):
            return _output_of(program, context.tick).begin(bool(program.overwrite))
    # A stage's records are kept so that a resume can reread them if only the next stage has
    # changed. That is unlikely for a stage that repeats an earlier one, as in a loop, so its input
    # is deleted early.
    spent = [stage - 1 - _STAGES_KEPT]
    if not stages or any(map(stages[stage - 1].is_same_as, stages[: stage - 1])):
        spent.append(stage - 2)
    area = area_of(program.output, program.id)
    for number in (number for number in spent if number >= 0):
        parts = Handover.read(program.handover(number)).parts
        area.store.delete_all([area.location_of(part) for part in parts])
    return []


def run_commit(
    package: bytes, stage: int, files: Sequence[str], status: bytes, context: TaskContext
) -> None:
    """Publish the winning attempts' `files`. Running it again finishes it, or does nothing."""
    with opened(package, stage, context) as program:
        output = _output_of(program, context.tick)
        area = output.area
        parts, side_files = parts_and_side_files(files, stage, len(program.jobs))
        if not program.stage(stage).is_last:
            area.verify([*parts, *side_files], context.tick)
            area.note(Handover.name(stage), Handover(parts, side_files, status).encode())
        elif output.is_past_commit_point():
            output.finish()
        else:
            for earlier in range(stage):
                side_files += Handover.read(program.handover(earlier)).side_files
            area.check()
            area.reveal([file for file in (*parts, *side_files) if file.area], context.tick)
            try:
                _publish(program, output, parts, side_files, context.tick)
            except RayReduceError as error:
                if not isinstance(error, JobCancelled | AreaGone):
                    # Raises if the output is at fault, and not the parts.
                    output.check(bool(program.overwrite))
                    area.note(REFUSED, b"")
                raise


def _publish(
    program: Program, output: Output, parts: list[Staged], others: list[Staged], tick: Tick
) -> None:
    area, format = output.area, program.stage(len(program.jobs) - 1).output_format
    side_files = [file for file in others if not output_of(file)]
    area.verify(side_files, tick)
    formats = program.named_outputs
    named = {name: [file for file in others if output_of(file) == name] for name in formats}
    notes = {name: _notes_of(formats[name]) for name, files in named.items() if files}

    def record_of(parts: list[Staged], others: list[Staged]) -> Record:
        sizes = [{file.name: file.size for file in files} for files in (parts, others)]
        return Record(program.id, sizes[0], sizes[1], _notes_of(format), notes)

    examples = output.examples(record_of(parts, others))
    parts = _verified(area, parts, format, _VERIFIED, tick, examples.get(None))
    for name in notes:
        files = sorted(named[name], key=lambda file: name_of(file.name))
        mark = f"{_VERIFIED}-{name}"
        with blamed_on(name):
            side_files += _verified(area, files, formats[name], mark, tick, examples.get(name))
    record = record_of(parts, side_files)
    state = read_state(area) if program.resume else None
    resumed = state.resumed if state else ()
    output.commit(record, [*parts, *side_files], bool(program.overwrite), resumed)


def _notes_of(format: OutputFormat) -> tuple[str, ...]:
    return tuple(getattr(format, "record_notes", ()))


def _verified(
    area: Area, parts: list[Staged], format: Any, mark: str, tick: Tick, example: str | None
) -> list[Staged]:
    """Check that the parts have the sizes that their tasks wrote, and reconcile their schemas.

    `example` is a part that stays in the table. The new parts must agree with it too.
    """
    locations = [area.location_of(part) for part in parts]
    can_agree = example and hasattr(format, "reconcile_with")
    reconcile = partial(format.reconcile_with, published=example) if can_agree else None
    if hasattr(format, "check_parts"):
        format.check_parts(locations)
    if not reconciles(format):
        if reconcile:
            reconcile([])
        area.verify(parts, tick)
        return parts
    found = area.find(parts)
    # An earlier try wrote this, and may have rewritten some parts since.
    if marked := area.read(mark):
        versions = msgpack.unpackb(marked)
        area.verify([part for part in parts if part.upload], tick)
    else:
        area.verify(parts, tick)
        versions = {p.source: found[p.source].version for p in parts if p.source in found}
        area.note(mark, msgpack.packb(versions))
    _check_present(area, parts, found)
    with ExitStack() as drafts:
        for name in {part.area or area.name for part in parts}:
            drafts.enter_context(area_of(area.output, name).draft("", None))
        (reconcile or format.reconcile)(locations)
    found = area.find(parts)
    _check_present(area, parts, found)

    def current(part: Staged) -> Staged:
        now = found[part.source]
        tick()
        return part if now.version == versions[part.source] else area.restage(part, now)

    return list(area.store.each(current, parts))


def _check_present(area: Area, parts: list[Staged], found: Container[str]) -> None:
    for part in parts:
        if part.source not in found:
            raise AreaGone(area.location_of(part))


def run_abort(package: bytes, context: TaskContext) -> bool | str:
    """Remove what a job wrote, except what a resume could use.

    Return a message about what was kept, or False if nothing was. If the job is past its commit
    point, publish its output instead and return True.
    """
    program, kept = bare_program(package), ""
    output = Output(program.output, program.id, context.tick)

    def keeps() -> bool:
        nonlocal kept
        return bool(kept := keep_work(output.area, context.tick))

    return output.abort(keeps) or kept or False
