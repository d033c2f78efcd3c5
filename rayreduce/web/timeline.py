"""Lays a job's attempts out in time, with a lane for each slot."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rayreduce.history import wording
from rayreduce.history.entries import History
from rayreduce.scheduler.status import AttemptRecord, Ending, Kind

# A browser draws this many bars quickly. With more attempts, similar neighbours share a bar.
MAX_BARS = 2000


@dataclass(slots=True)
class Bar:
    attempt: AttemptRecord
    """The first of the attempts that the bar represents."""
    left: float
    right: float
    """`left` and `right` are percentages of the job's elapsed time."""
    style: str
    count: int = 1


class Lane(NamedTuple):
    slot: str
    bars: list[Bar]


class Timeline(NamedTuple):
    nodes: dict[str, list[Lane]]
    ticks: list[tuple[float, str]]
    styles: set[str]
    """Every style in use, for the legend."""


def lay_out(history: History) -> Timeline:
    start, span = history.status.start_time, max(wording.elapsed(history.status), 0.001)
    slots: dict[tuple[str, str], list[Bar]] = defaultdict(list)
    for attempt in history.attempts:
        left = 100 * ((attempt.start_time or attempt.launch_time) - start) / span
        right = min(left + 100 * wording.run_time(attempt) / span, 100)
        slots[attempt.node, attempt.slot].append(Bar(attempt, left, right, _style(attempt)))
    width = 100 * len(slots) / MAX_BARS if len(history.attempts) > MAX_BARS else 0
    nodes = defaultdict(list)
    for (node, slot), bars in slots.items():
        name = wording.node_name(node, history.summary.addresses)
        nodes[name].append(Lane(slot or "no slot yet", _merged(bars, width)))
    styles = {
        word for bars in slots.values() for s in {b.style for b in bars} for word in s.split()
    }
    return Timeline(dict(sorted(nodes.items())), list(_ticks(span)), styles)


def _style(attempt: AttemptRecord) -> str:
    kind, ending = attempt.id.kind, attempt.ending
    if ending is None or ending is Ending.SUCCEEDED:
        style = kind.value if kind in (Kind.MAP, Kind.REDUCE) else "chore"
        style += "" if ending else " running"
    else:
        style = "failed" if ending.is_failure else "stopped"
    if attempt.speculative:
        return f"{style} speculative"
    return f"{style} retry" if attempt.id.number else style


def _merged(bars: Sequence[Bar], width: float) -> list[Bar]:
    """Bars of one style that fit in `width` together become one. Rare styles are drawn on top."""
    merged: dict[str, list[Bar]] = defaultdict(list)
    for bar in sorted(bars, key=lambda bar: bar.left):
        alike = merged[bar.style]
        if alike and bar.right - alike[-1].left < width and bar.left - alike[-1].right < 0.5:
            alike[-1].right = max(alike[-1].right, bar.right)
            alike[-1].count += 1
        else:
            alike.append(bar)
    plain_first = sorted(merged, key=lambda style: style not in ("map", "reduce", "chore"))
    return [bar for style in plain_first for bar in merged[style]]


def _ticks(span: float) -> Iterator[tuple[float, str]]:
    unit, size = next(
        (unit, size)
        for unit, size in (("h", 3600), ("min", 60), ("s", 1), ("ms", 0.001))
        if span >= 3 * size or unit == "ms"
    )
    power = 10 ** math.floor(math.log10(span / size / 6))
    step = next(power * n for n in (1, 2, 5, 10) if span / size / (power * n) <= 6)
    for number in range(math.ceil(0.94 * span / size / step)):
        yield 100 * number * step * size / span, f"{number * step:g} {unit}" if number else "0"
