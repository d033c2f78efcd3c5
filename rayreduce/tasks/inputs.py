"""Finding what a stage's sources name."""

from collections.abc import Sequence

import pyarrow as pa

from rayreduce.commit.areas import area_of
from rayreduce.commit.record import NAMED, RECORD, SUCCESS, TEMPORARY, read_record
from rayreduce.context import TaskContext
from rayreduce.errors import RayReduceError
from rayreduce.formats.files import FileInputFormat, FileSplit
from rayreduce.formats.handover import HandoverInput
from rayreduce.formats.protocols import InputFormat, InputSplit
from rayreduce.fs.listing import children, glob
from rayreduce.fs.stores import store_of
from rayreduce.fs.threads import concurrently
from rayreduce.fs.uris import join
from rayreduce.spec.program import Program, Source, Stage

_TYPES = "column-types"  # in the job's area
_SOURCES_AT_ONCE = 8  # few, since each source makes many concurrent requests itself


def threads_for(format: InputFormat, location: str) -> int:
    """How many of a format's calls to make at once. A user's format may not be thread-safe."""
    is_ours = type(format).__module__.startswith("rayreduce.")
    return store_of(location).threads if is_ours and getattr(format, "reads_files", True) else 1


def find_all(stage: Stage, context: TaskContext) -> list[tuple[int, InputSplit]]:
    """Each uncut split, in the order of the sources, with the number of its route."""
    sources, found = stage.sources, []
    threads = min(_SOURCES_AT_ONCE, *(threads_for(s.route.format, s.location) for s in sources))
    for wholes in concurrently(_find, sources, threads):
        found.append(list(wholes))
        context.tick()
    numbers = {id(route): number for number, route in enumerate(stage.routes)}
    for route in stage.routes:
        if hasattr(route.format, "compare_inputs"):
            places = [place for place, source in enumerate(sources) if source.route is route]
            compared = route.format.compare_inputs([found[place] for place in places])
            for place, wholes in zip(places, compared, strict=True):
                found[place] = wholes
    routes = (numbers[id(source.route)] for source in sources)
    return [(number, whole) for number, some in zip(routes, found, strict=True) for whole in some]


def _find(source: Source) -> Sequence[InputSplit]:
    format, location = source.route.format, source.location
    if source.written_by:
        return find_output(format, location, source.written_by, source.named)
    found = format.find(location)
    if not found and isinstance(format, FileInputFormat) and not isinstance(format, HandoverInput):
        _check_meant_to_be_empty(location)
    return found


def find_output(
    format: InputFormat, output: str, job: str, named: str | None = None
) -> Sequence[InputSplit]:
    """Find the parts that one job wrote, to its main output or to a `named` one.

    The record is read last, so it also proves that the listing was of this job's files.
    """
    store, folder = store_of(output), join(output, NAMED, named) if named else output
    found = format.find(folder) if not named or store.stat(join(folder, "")) else []
    file, marker = store.each(store.file, [join(output, RECORD), join(output, SUCCESS)])
    if not (marker or found):
        raise RayReduceError(f"The output of job {job} is gone from {output}. Run that job again.")
    if file is None:  # the user has deleted the record, so read the folder as it is
        return found
    record = read_record(file)
    own = next((each for each in record.commits if each.job == job), None)
    if own is None or own.replaced_by:
        raise RayReduceError(
            f"The output of job {job} is gone: job {own.replaced_by if own else record.job} has "
            f"replaced it in {output}. Use that job's result, or give each job its own output."
        )
    parts = {join(output, name) for name in (own.parts_of(named) if named else own.parts)}
    if named and parts and not found:
        raise RayReduceError(f"{folder} has been deleted. Run job {job} again.")
    return [each for each in found if not isinstance(each, FileSplit) or each.source in parts]


def _check_meant_to_be_empty(location: str) -> None:
    """Refuse an empty input unless a job wrote it: an empty folder may be an unmounted disk."""
    folders = (children(e.location, recursive=True) for e in glob(location) if e.is_folder)
    for found in folders:
        nested = (name for name, entry in found.items() if "/" in name and entry.size)
        if SUCCESS in found and (RECORD in found or all(n.startswith(TEMPORARY) for n in nested)):
            return
    raise RayReduceError(
        f"The input {location} matches nothing: it holds no files, apart from any whose names, or "
        "whose folders' names, start with _ or a dot. Check its path."
    )


def inherited_types(
    program: Program, stage: int, wholes: Sequence[tuple[int, InputSplit]]
) -> pa.Schema | None:
    """The input's column types, if this is the last stage and its output format can use them.

    A pipeline's first stage stores them, since the input may be gone when the last stage starts.
    """
    last = len(program.jobs) - 1
    if stage not in (0, last) or not hasattr(program.stage(last).output_format, "inherit_types"):
        return None
    area, name = area_of(program.output, program.id), join(TEMPORARY, program.id, _TYPES)
    if stage > 0:
        file = area.store.file(join(program.output, name))
        return file and pa.ipc.read_schema(pa.py_buffer(area.store.read(file)))
    types = _column_types(program.stage(0), wholes)
    if types and last:
        area.write(name, types.serialize().to_pybytes())
    return types if types and not last else None


def _column_types(stage: Stage, wholes: Sequence[tuple[int, InputSplit]]) -> pa.Schema:
    """The column types of each route's first file. Where routes disagree, the first one wins."""
    typed = {n: r.format for n, r in enumerate(stage.routes) if hasattr(r.format, "column_types")}
    fields: dict[str, pa.Field] = {}
    for number, whole in wholes if typed else ():
        if whole.length and (format := typed.pop(number, None)):
            fields = {field.name: field for field in format.column_types(whole) or ()} | fields
    return pa.schema(fields.values())
