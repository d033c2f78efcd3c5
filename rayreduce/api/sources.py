"""Turns the `input` argument of a run into the sources of its first stage."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from rayreduce.api.memory.pairs import Pairs
from rayreduce.api.memory.pieces import MemoryInput
from rayreduce.api.memory.tables import ArrowStream, RayDataset, is_table, table_input
from rayreduce.api.records import Records
from rayreduce.api.temporary import TemporaryOutput
from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.text.plain import TextInput
from rayreduce.fs.uris import absolute
from rayreduce.spec.job import Input, JobSpec, Location
from rayreduce.spec.program import Route, Source
from rayreduce.spec.roles import is_cogroup

Inputs = Location | Input | Records | Pairs | ArrowStream | RayDataset | Iterable["Inputs"]


class Found(NamedTuple):
    sources: tuple[Source, ...]
    temporary: list[TemporaryOutput]
    """Temporary outputs among the inputs, which must be kept alive until the job ends."""


def find_sources(inputs: Inputs, job: JobSpec, limit: int | None = None) -> Found:
    """Inputs that share a format and a mapper share one `Route`, and so may share a map.

    With a `limit`, a table's rows after that many may be left out.
    """
    routes: dict[tuple[int, int, int], Route] = {}
    text, temporary = TextInput(), []
    sources: list[Source] = []
    for number, each in _numbered(inputs, job):
        source, format = each.source, each.format or job.input_format
        mapper = each.mapper or job.mapper
        classes: tuple[type, ...] = ()
        written_by = named = None
        if isinstance(source, Records):
            if source.temporary:
                temporary.append(source.temporary)
            if source.temporary or source.named:  # the job's `input_format` does not apply to these
                format = each.format
            classes, written_by, named = source.classes(), source.id, source.named
            format, source = format or source.input_format(), source.location()
        elif isinstance(source, Pairs) or is_table(source):
            format = _in_memory(each, limit)
            source = f"{format.kind} {len(sources) + 1}"
        format = format or text
        route = routes.setdefault((id(format), id(mapper), number), Route(format, mapper, number))
        if route.reads_files and not isinstance(source, str | os.PathLike):
            raise RayReduceError(
                "An input is a path, a URI, a result, a table, an rr.Input or a list of these, not "
                f"{brief(source)}. For pairs in memory, use rr.Pairs(pairs) or job.apply(pairs)."
            )
        location = absolute(source) if route.reads_files else str(source)
        sources.append(Source(location, route, classes, written_by, named))
    return Found(tuple(sources), temporary)


def _in_memory(input: Input, limit: int | None) -> MemoryInput:
    if input.format is not None:
        raise RayReduceError("An input that is in memory has no format. Leave it out.")
    if isinstance(input.source, Pairs):
        return input.source.format
    return table_input(input.source, limit)


def _numbered(inputs: Any, job: JobSpec) -> Iterator[tuple[int, Input]]:
    """Yield each input with its cogroup number.

    For a cogroup reducer, each item of the outermost list is one input. Otherwise all have number
    0.
    """
    items = list(inputs) if is_cogroup(job.reducer) and _is_list(inputs) else [inputs]
    for number, item in enumerate(items or [items]):
        if not (found := list(_flatten(Input(item)))):
            if len(items) > 1:
                raise RayReduceError(
                    f"Input {number + 1} of the cogroup is an empty list. Name at least one file "
                    "or folder, or give rr.Pairs([]) for an input with no records."
                )
            raise RayReduceError("The list of inputs is empty. Name at least one file or folder.")
        yield from ((number, each) for each in found)


def _is_list(source: object) -> bool:
    return isinstance(source, list | tuple | Iterator) and not is_table(source)


def _flatten(outer: Input) -> Iterator[Input]:
    source = outer.source
    if isinstance(source, Input):
        inner = Input(source.source, source.format or outer.format, source.mapper or outer.mapper)
        yield from _flatten(inner)
    elif _is_list(source):
        for each in source:
            yield from _flatten(replace(outer, source=each))
    else:
        yield outer
