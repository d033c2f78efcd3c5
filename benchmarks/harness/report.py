"""Results as tables: medians, ratios and what became of each goal."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.harness.answers import agree
from benchmarks.harness.rows import Figure, Probe, Row

Results = Mapping[str, Mapping[str, Any]]
"""One row's results, by contender."""

Line = Sequence[str]

RACE_COLUMNS = (
    "job",
    "engine",
    "seconds",
    "ns a record",
    "peak MB",
    "our speed-up",
    "goal",
    "MB on the wire",
    "our share",
    "goal for bytes",
)
FIGURE_COLUMNS = ("measurement", "figure", "value", "goal")


@dataclass(frozen=True)
class Report:
    rows: Sequence[Row | Probe]
    results: Mapping[str, Results]
    scale: float

    def problems(self) -> Iterator[str]:
        """Failures and wrong answers. A missed goal is a result, not a problem."""
        for row in self.rows:
            results = self.results.get(row.name, {})
            for name, result in results.items():
                if "error" in result:
                    yield f"{row.name}: {name} failed. {result['error']}"
            answers = [(name, r["answer"]) for name, r in results.items() if r.get("answer")]
            for name, answer in answers:
                first, expected = answers[0]
                if not answer[0]:
                    yield f"{row.name}: {name} wrote nothing."
                elif not agree(expected, answer):
                    yield f"{row.name}: {first} and {name} disagree: {expected} and {answer}."

    def show(self) -> None:
        console = Console(width=None if Console().is_terminal else 200)
        for columns, *lines in self._tables():
            table = Table(*columns, box=None)
            for line in lines:
                table.add_row(*map(Text, line))
            console.print(table, "")

    def markdown(self) -> str:
        return "\n".join(
            "".join(f"| {' | '.join(line)} |\n" for line in [head, ["---"] * len(head), *lines])
            for head, *lines in self._tables()
        )

    def _tables(self) -> list[list[Line]]:
        races: list[Line] = []
        figures: list[Line] = []
        for row in self.rows:
            results = self.results.get(row.name, {})
            if isinstance(row, Row):
                table, lines = races, _race(row, results, self.scale)
            else:
                table, lines = figures, _probe(results)
            table.extend(["" if index else row.title, *line] for index, line in enumerate(lines))
        tables = [(RACE_COLUMNS, races), (FIGURE_COLUMNS, figures)]
        return [_without_empty_columns(columns, lines) for columns, lines in tables if lines]


def _without_empty_columns(head: Line, lines: Sequence[Line]) -> list[Line]:
    used = [column for column in zip(head, *lines, strict=True) if any(column[1:])]
    return list(zip(*used, strict=True))


def medians(row: Row, results: Results) -> dict[str, float]:
    timed = (name for name in row.runs if "seconds" in results.get(name, {}))
    return {name: statistics.median(results[name]["seconds"]) for name in timed}


def _race(row: Row, results: Results, scale: float) -> Iterator[Line]:
    seconds, us = medians(row, results), next(iter(row.runs))
    goals = {
        min(peers, key=seconds.__getitem__): goal.times
        for goal in row.goals
        if (peers := seconds.keys() & goal.peers)
    }
    for name, taken in seconds.items():
        ratio = verdict = ""
        if name != us and us in seconds:
            ratio = f"{taken / seconds[us]:.2f}x"
            if name in goals:
                verdict = _verdict(f"{goals[name]:.2g}x", taken / seconds[us] >= goals[name])
        each = _number(taken * 1e9 / (row.records * row.size * scale)) if row.records else ""
        memory = _number(results[name]["memory"] / 1e6)
        yield name, _number(taken), each, memory, ratio, verdict, *_traffic(row, results, name)


def _traffic(row: Row, results: Results, name: str) -> Line:
    """A contender's bytes on the wire and, if it is the goal's peer, how ours compare."""
    if not row.traffic:
        return "", "", ""
    sent = statistics.median(results[name]["traffic"])
    ours = results.get(next(iter(row.runs)), {}).get("traffic")
    if name != row.traffic.peer or not ours:
        return _number(sent / 1e6), "", ""
    share, most = statistics.median(ours) / sent, row.traffic.at_most
    return _number(sent / 1e6), f"{share:.2f}x", _verdict(f"at most {most:g}x", share <= most)


def _probe(results: Results) -> Iterator[Line]:
    for result in results.values():
        for figure in (Figure(**fields) for fields in result.get("figures", ())):
            verdicts = []
            if (least := figure.at_least) is not None:
                verdicts.append(_verdict(f"at least {_number(least)}", figure.value >= least))
            if (most := figure.at_most) is not None:
                verdicts.append(_verdict(f"at most {_number(most)}", figure.value <= most))
            yield (
                figure.label,
                f"{_number(figure.value)} {figure.unit}".strip(),
                ", ".join(verdicts),
            )


def _verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else 'MISSED'}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
