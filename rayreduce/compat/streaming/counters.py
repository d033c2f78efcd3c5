"""A job's counters, printed as Hadoop prints them."""

from collections.abc import Mapping

_GROUPS = {"job": "Job Counters", "task": "Map-Reduce Framework"}
_NAMES = {
    "job": {
        "maps": "Launched map tasks",
        "reduces": "Launched reduce tasks",
        "data_local_maps": "Data-local map tasks",
    },
    "task": {"spilled_records": "Spilled Records", "shuffle_bytes": "Reduce shuffle bytes"},
}


def format_counters(counters: Mapping[str, Mapping[str, int | float]]) -> str:
    lines = []
    for group in [*_GROUPS, *sorted(set(counters) - set(_GROUPS))]:
        if values := counters.get(group):
            lines.append(f"\t{_GROUPS.get(group, group)}")
            names = values if group in _GROUPS else sorted(values)
            lines += [f"\t\t{_label(group, name)}={values[name]}" for name in names]
    return "\n".join([f"Counters: {sum(map(len, counters.values()))}", *lines])


def _label(group: str, name: str) -> str:
    if group not in _GROUPS:
        return name
    return _NAMES[group].get(name, name.replace("_", " ").capitalize())
