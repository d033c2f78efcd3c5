"""From Hadoop's properties to the settings of an ordinary job."""

import math
from typing import Any

from rayreduce.compat.streaming.classes import class_named
from rayreduce.compat.streaming.keyfields import KeyFields, KeySpec, parse_specs
from rayreduce.compat.streaming.ordering import WithPlainKeys, WithSortKeys
from rayreduce.compat.streaming.partitioners import HadoopPartitioner, KeyFieldPartitioner
from rayreduce.compat.streaming.properties import Properties
from rayreduce.spec.roles import Transform

COMPARATOR = "mapreduce.job.output.key.comparator.class"
_GROUPING = "mapreduce.job.output.group.comparator.class"


def attempt_settings(properties: Properties, timeout_ms: int) -> dict[str, Any]:
    sides = ("map", "reduce")
    attempts = [
        properties.number(name, 4, least=1)
        for side in sides
        if (name := f"mapreduce.{side}.maxattempts") in properties
    ]
    speculates = [properties.flag(f"mapreduce.{side}.speculative", True) for side in sides]
    timeout_ms = properties.number("mapreduce.task.timeout", timeout_ms, least=-1)
    return {
        "max_attempts": max(attempts, default=4),
        "speculative": all(speculates),
        "task_timeout": timeout_ms / 1000 if timeout_ms > 0 else math.inf,
    }


def ordered_roles(
    mapper: Transform | None,
    combiner: Transform | None,
    reducer: Transform | None,
    properties: Properties,
) -> dict[str, Transform | None]:
    """The roles of a job that has a shuffle, wrapped so that keys sort by its comparator."""
    # Only validates it: neither kind changes the lines that a reducer reads.
    _is_by_fields(_GROUPING, properties)
    fields = None
    if _is_by_fields(COMPARATOR, properties):
        fields = _key_fields("mapreduce.partition.keycomparator.options", properties)
    if fields is None:
        return {"mapper": mapper, "combiner": combiner, "reducer": reducer}
    return {
        "mapper": WithSortKeys(mapper, fields),
        "combiner": combiner and WithSortKeys(WithPlainKeys(combiner), fields),
        "reducer": WithPlainKeys(reducer),
    }


def _is_by_fields(comparator: str, properties: Properties) -> bool:
    """Whether it is KeyFieldBasedComparator rather than byte order. Any other is refused."""
    name = properties.text(comparator)
    if not name or name.endswith("io.Text$Comparator"):
        return False
    return bool(class_named(comparator, name, ["KeyFieldBasedComparator"]))


def partitioner_named(name: str, properties: Properties) -> HadoopPartitioner:
    known = ["HashPartitioner", "KeyFieldBasedPartitioner"]
    if class_named("-partitioner", name, known) == "HashPartitioner":
        return HadoopPartitioner()
    if count := properties.number("num.key.fields.for.partition", 0):
        return KeyFieldPartitioner(_fields([KeySpec(last_field=count)], properties))
    return KeyFieldPartitioner(
        _key_fields("mapreduce.partition.keypartitioner.options", properties)
    )


def _key_fields(name: str, properties: Properties) -> KeyFields | None:
    if not (options := properties.text(name)):
        return None
    specs, ignored = parse_specs(options)
    if ignored:
        properties.notes.append(f"As in Hadoop, {' '.join(ignored)} in {name} means nothing.")
    return _fields(specs, properties)


def _fields(specs: list[KeySpec], properties: Properties) -> KeyFields:
    separator = properties.separator("mapreduce.map.output.key.field.separator")
    if len(separator) > 1 and any(max(s.first_field, s.last_field) > 1 for s in specs):
        properties.notes.append(
            "As in Hadoop, a key field separator of several bytes shifts the fields after the "
            "first. One of a single byte does not."
        )
    return KeyFields(tuple(specs), separator)
