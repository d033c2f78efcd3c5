"""The start of a run: take over an earlier run's work if resuming, and remove the rest.

No file moves. The new run records in its own area which files it has taken. It then closes the old
area, so that a run which was wrongly presumed dead can no longer commit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from rayreduce.commit.areas import Area, Staged, Tick, area_of
from rayreduce.errors import RayReduceError
from rayreduce.formats.handover import Handover
from rayreduce.fs.uris import join
from rayreduce.spec.job import JobSpec
from rayreduce.spec.program import Program
from rayreduce.spec.work import KeptPart
from rayreduce.tasks.resume.fingerprints import Fingerprint
from rayreduce.tasks.resume.kept import STATE, ResumeState, Work, encode, read_state, read_work
from rayreduce.tasks.writing import as_reported, from_report


def begin_run(
    program: Program, state: ResumeState, others: Sequence[str], tick: Tick
) -> ResumeState:
    """`others` are the output's other areas. Return `state`, with what it has taken over."""
    area = area_of(program.output, program.id)
    # An earlier attempt has already taken over.
    if program.resume and (stored := read_state(area)) and stored.resumed:
        if stored.input != state.input:
            raise RayReduceError("The input changed as the job began. Resume it again.")
        _close(area, stored)
        return stored
    areas = [area_of(program.output, name) for name in others]
    states = {each.name: found for each in areas if (found := read_state(each))}
    still_open = {each.name for each in areas if each.name in states and each.is_open()}
    taken = {name for each in states.values() for name in each.resumed}
    earlier = [
        name
        for name in states.keys() - taken
        if program.overwrite != "partitions" or _repeats(state, states[name], name in still_open)
    ]
    if program.resume and earlier:
        latest = max(earlier, key=lambda name: states[name].began)
        state = _take_over(area, state, area_of(program.output, latest), states[latest], tick)
    area.note(STATE, encode(state))
    _close(area, state)
    for name in earlier:
        may_be_alive = name in still_open and name not in state.resumed
        for other in (each for each in (*states[name].resumed, name) if each not in state.resumed):
            obsolete = area_of(program.output, other)
            if may_be_alive:  # it keeps its files, but can no longer be resumed
                area.store.delete(join(obsolete.folder, STATE))
            else:
                obsolete.discard()
            tick()
    return state


def _close(area: Area, state: ResumeState) -> None:
    """Close the resumed areas. Store the new state first, or their aborts would delete files."""
    for name in state.resumed:
        area_of(area.output, name).close()


def _repeats(state: ResumeState, earlier: ResumeState, may_be_alive: bool) -> bool:
    """Whether this repeats `earlier`. Most runs that replace partitions are unrelated."""
    return state.sources == earlier.sources and (not may_be_alive or state.stages == earlier.stages)


def _take_over(
    area: Area, state: ResumeState, old: Area, earlier: ResumeState, tick: Tick
) -> ResumeState:
    work = read_work(old, earlier)
    if not (work.stages or work.receipts):
        return state
    pairs = list(zip(state.stages, earlier.stages, strict=False))
    if not any(new.is_of_same_job(was) or (new.code and new.is_same_as(was)) for new, was in pairs):
        names = " | ".join(stage.name or stage.roles for stage in earlier.stages)
        raise RayReduceError(
            f"{area.output} holds the unfinished work of another job, {names} ({old.name}). "
            "Resume that job, or run this one without resume, which removes that work."
        )
    if state.input != earlier.input:
        return state
    are_same = (new.is_same_as(was) for new, was in pairs[: len(state.stages) - 1])
    same = sum(takewhile(bool, are_same))
    finished = len(work.stages)
    has_parts = same >= finished < len(pairs) and Fingerprint.shares_parts_with(*pairs[finished])
    work = _from_area(old.name, Work(work.stages[:same], work.receipts if has_parts else []))
    old.reveal(work.published(state), tick)
    work = _intact(area, work, state, tick)
    if not (work.stages or work.receipts):
        return state
    for number, stage in enumerate(work.stages):
        area.note(Handover.name(number), stage.encode())
    resumed = tuple(sorted({old.name, *(file.area for file in work.all_files(state))}))
    return replace(
        state, resumed=resumed, kept_stages=len(work.stages), kept_parts=tuple(work.receipts)
    )


def _from_area(name: str, work: Work) -> Work:
    """The same work, with each file marked with the area that holds it."""

    def placed(files: Iterable[Staged]) -> list[Staged]:
        return [file._replace(area=file.area or name) for file in files]

    stages = [Handover(placed(s.parts), placed(s.side_files), s.status) for s in work.stages]
    receipts = []
    for receipt in work.receipts:
        files = tuple(map(as_reported, placed(map(from_report, receipt.part.report.files))))
        report = replace(receipt.part.report, files=files, seconds={})
        receipts.append(replace(receipt, part=replace(receipt.part, report=report)))
    return Work(stages, receipts)


def _intact(area: Area, work: Work, state: ResumeState, tick: Tick) -> Work:
    """The part of `work` whose files still exist. Only the last stage's parts are needed."""
    files = work.all_files(state)
    sizes = area.sizes(files, tick)
    intact = {file for file, size in zip(files, sizes, strict=True) if size == file.size}
    stages = list(takewhile(lambda stage: intact.issuperset(stage.side_files), work.stages))
    while stages and not intact.issuperset(stages[-1].parts):
        stages.pop()
    if len(stages) < len(work.stages):
        return Work(stages, [])
    of_receipts = zip(work.receipts, list(work.files(state))[len(stages) :], strict=True)
    return Work(
        stages, [each for each, (read, other) in of_receipts if intact.issuperset(read + other)]
    )


def within_limit(parts: Sequence[KeptPart], job: JobSpec) -> tuple[KeptPart, ...]:
    """The parts to reuse. If they exceed the limit on bad records, redo those that have any."""

    def count(part: KeptPart, counter: str) -> float:
        return part.report.counters.get("task", {}).get(counter, 0)

    bad, read = (
        sum(count(p, name) for p in parts) for name in ("bad_records", "map_input_records")
    )
    limit = job.max_bad_records * (read if isinstance(job.max_bad_records, float) else 1)
    can_stand = bad <= limit and bad < read
    return tuple(part for part in parts if can_stand or not count(part, "bad_records"))
