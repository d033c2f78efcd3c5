"""Notices inputs whose keys can never meet, such as "42" from CSV and 42 from Parquet.

Each map labels its segments with the families of keys that it emitted, and each reducer compares.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime
from uuid import UUID

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.records.columns import holds_objects, is_tuple, to_python, tuple_column
from rayreduce.records.hashing import hash_keys
from rayreduce.records.keys import family
from rayreduce.spec.partitioners import HashPartitioner, Partitioner
from rayreduce.spec.program import Stage

_FAMILIES = {
    family(example): name
    for example, name in [
        (0, "numbers"),
        ("", "str"),
        (b"", "bytes"),
        (date.min, "dates"),
        (datetime.min, "naive datetimes"),
        (datetime.min.replace(tzinfo=UTC), "aware datetimes"),
        (UUID(int=0), "UUIDs"),
        ((), "tuples"),
    ]
}


def key_families(keys: pa.Array, partitioner: Partitioner) -> list[tuple[str, str]]:
    """Which type families occur in `keys`, and in the tuple fields that must match."""
    if not isinstance(partitioner, HashPartitioner):
        return list(_families(keys, "keys", fields=1))
    if partitioner.fields and not pa.types.is_struct(keys.type):
        keys = tuple_column([keys])
    return list(_families(keys, "keys", partitioner.fields))


def _families(keys: pa.Array, place: str, fields: int | None = None) -> Iterator[tuple[str, str]]:
    keys = keys.drop_null()
    examples = to_python(keys if holds_objects(keys.type) else keys[:1])
    yield from ((place, _FAMILIES[found]) for found in sorted(set(map(family, examples))))
    if is_tuple(keys.type):
        for number, field in enumerate(keys.flatten()[:fields]):
            yield from _families(field, f"{place}[{number}]")
            # A constant field is a tag, and later fields may differ between inputs.
            if len(np.unique(hash_keys(field))) == 1:
                break


class KeyCensus:
    def __init__(self) -> None:
        self._seen: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))

    def add(self, label: tuple[int, list[tuple[str, str]]]) -> None:
        route, families = label
        for place, name in families:
            self._seen[place][route].add(name)

    def check(self, stage: Stage) -> None:
        for place, by_route in self._seen.items():
            for route, families in by_route.items():
                others = set().union(*(f for other, f in by_route.items() if other != route))
                if others and not others & families:
                    raise RayReduceError(
                        f"The {place} from {stage.describe(route)} are "
                        f"{' and '.join(sorted(families))}, while those from the other inputs are "
                        f"{' and '.join(sorted(others))}, so they can never meet in a reducer. "
                        "Convert one side in its mapper, or give its format a schema."
                    )
