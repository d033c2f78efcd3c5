"""The resources that an attempt needs.

Amounts are fractions, so that ten tenths make exactly one.
"""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

from rayreduce.spec.resources import CPU, GPU
from rayreduce.spec.work import StageSettings

Amount = int | Fraction
Setting = tuple[str, dict[str, float]]
"""The name of a job's setting, and the resources that it asks for."""

ABORTS = "rayreduce/aborts"
"""A node that has this resource runs one abort at a time, though it has no core for any task."""

_LEAST_CORES = Fraction(1, 16)  # each attempt is a process, however little it asks for


class Need(NamedTuple):
    cores: Amount = 1
    others: tuple[tuple[str, Amount], ...] = ()

    @staticmethod
    def of(resources: Mapping[str, float]) -> "Need":
        others = {name: exact(amount) for name, amount in resources.items() if name != CPU}
        # An attempt cannot span two GPUs, so round its share up to 1/n.
        if 0 < others.get(GPU, 0) < 1:
            others[GPU] = Fraction(1, math.floor(1 / others[GPU]))
        return Need(max(exact(resources.get(CPU, 1)), _LEAST_CORES), tuple(sorted(others.items())))


ONE_CORE = Need()


def needs_of(stages: Iterable[StageSettings]) -> list[Setting]:
    names = "map_resources", "reduce_resources"
    return [(name, getattr(stage, name)) for stage in stages for name in names]


def exact(amount: float) -> Amount:
    return int(amount) if amount == int(amount) else Fraction(amount).limit_denominator(10_000)
