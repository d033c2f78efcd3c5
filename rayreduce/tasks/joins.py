"""Notices inputs whose keys can never meet, such as "42" from CSV and 42 from Parquet.

Each map labels its segments with the families of keys that it emitted, and each reducer compares.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.records.columns import PICKLED, to_python
from rayreduce.records.keys import key_at
from rayreduce.spec.program import Stage

_FAMILIES: dict[str, Any] = {
    "numbers": int | float | Decimal,
    "str": str,
    "bytes": bytes,
    "datetimes": datetime,
    "dates": date,
    "UUIDs": UUID,
    "tuples": tuple,
}


def key_families(keys: pa.Array, fields: int | None) -> list[tuple[str, str]]:
    """Which families occur in `keys`, and in each of the `fields` of a tuple that must meet."""
    keys = keys.drop_null()
    examples = to_python(keys) if keys.type == PICKLED or not keys else [key_at(keys, 0)]
    if fields:
        examples = [key[:fields] if isinstance(key, tuple) else (key,) for key in examples]
    return sorted({found for key in examples for found in _families(key, "keys")})


def _families(key: Any, place: str) -> Iterator[tuple[str, str]]:
    if key is not None:
        yield place, next(name for name, kind in _FAMILIES.items() if isinstance(key, kind))
    if isinstance(key, tuple):
        for number, field in enumerate(key):
            yield from _families(field, f"{place}[{number}]")


class KeyCensus:
    def __init__(self) -> None:
        self._seen: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))

    def add(self, route: int, families: list[tuple[str, str]]) -> None:
        for place, family in families:
            self._seen[place][route].add(family)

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
