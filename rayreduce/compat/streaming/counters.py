"""A job's counters, printed as Hadoop prints them."""

from rayreduce.compat.reporter import reported
from rayreduce.context import Counters

_GROUPS = {"job": "Job Counters", "task": "Map-Reduce Framework"}
_NAMES = {
    "job": {
        "maps": "Launched map tasks",
        "reduces": "Launched reduce tasks",
        "data_local_maps": "Data-local map tasks",
    },
    "task": {"spilled_records": "Spilled Records", "shuffle_bytes": "Reduce shuffle bytes"},
}


def format_counters(counters: Counters) -> str:
    groups = [
        (title, [(_label(group, name), value) for name, value in counters[group].items()])
        for group, title in _GROUPS.items()
        if counters.get(group)
    ]
    groups += sorted((group, sorted(each.items())) for group, each in reported(counters).items())
    lines = [f"Counters: {sum(map(len, counters.values()))}"]
    for title, values in groups:
        lines += [f"\t{title}", *(f"\t\t{name}={value}" for name, value in values)]
    return "\n".join(lines)


def _label(group: str, name: str) -> str:
    return _NAMES[group].get(name, name.replace("_", " ").capitalize())
