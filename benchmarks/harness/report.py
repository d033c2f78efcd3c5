"""Results as tables: first and repeated times, ratios and what became of each goal."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    "first run, s",
    "our lead",
    "goal",
    "repeated, s",
    "our lead",
    "goal",
    "ns a record",
    "peak MB",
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
                races += _titled(row.title, _race(row, results, self.scale))
                figures += _titled(row.title, map(_figure, _growth(row, self.results)))
            else:
                figures += _titled(row.title, map(_figure, _probe(results)))
        tables = [(RACE_COLUMNS, races), (FIGURE_COLUMNS, figures)]
        return [_without_empty_columns(columns, lines) for columns, lines in tables if lines]


def conditions(record: Mapping[str, Any]) -> str:
    """The machine that results come from, and what was unusual about the run."""
    notes = [record["machine"]]
    if record["scale"] != 1:
        notes.append(f"{record['scale']:g} of the usual size")
    if record["share_engines"]:
        notes.append("a first run may follow other jobs on its engine")
    return "; ".join(notes)


def _titled(title: str, lines: Iterable[Line]) -> list[Line]:
    return [["" if index else title, *line] for index, line in enumerate(lines)]


def _without_empty_columns(head: Line, lines: Sequence[Line]) -> list[Line]:
    used = [column for column in zip(head, *lines, strict=True) if any(column[1:])]
    return list(zip(*used, strict=True))


def first_runs(row: Row, results: Results) -> dict[str, float]:
    """Each contender's seconds for its first run after the warm-up."""
    return {name: seconds[0] for name, seconds in _times(row, results).items()}


def repeated_runs(row: Row, results: Results) -> dict[str, float]:
    """The median of its later runs, for each contender that had any."""
    times = _times(row, results)
    return {name: statistics.median(later) for name, (_, *later) in times.items() if later}


def _times(row: Row, results: Results) -> dict[str, Sequence[float]]:
    timed = (name for name in row.runs if "seconds" in results.get(name, {}))
    return {name: results[name]["seconds"] for name in timed}


def _race(row: Row, results: Results, scale: float) -> Iterator[Line]:
    first, repeated = first_runs(row, results), repeated_runs(row, results)
    for name, taken in first.items():
        each = _number(taken * 1e9 / (row.records * row.size * scale)) if row.records else ""
        yield (
            name,
            *_standing(row, first, name),
            *_standing(row, repeated, name),
            each,
            _number(results[name]["memory"] / 1e6),
            *_traffic(row, results, name),
        )


def _standing(row: Row, seconds: Mapping[str, float], name: str) -> Line:
    """A contender's time, our lead over it and, if it is a goal's fastest peer, the verdict."""
    if name not in seconds:
        return "", "", ""
    if name == row.ours or row.ours not in seconds:
        return _number(seconds[name]), "", ""
    lead, verdict = seconds[name] / seconds[row.ours], ""
    for goal in row.goals:
        peers = [peer for peer in goal.peers if peer in seconds]
        if name == min(peers, key=seconds.__getitem__, default=None):
            verdict = _verdict(f"{goal.times:.2g}x", lead >= goal.times)
    return _number(seconds[name]), f"{lead:.2f}x", verdict


def _traffic(row: Row, results: Results, name: str) -> Line:
    """A contender's bytes on the wire and, if it is the goal's peer, how ours compare."""
    if not row.traffic:
        return "", "", ""
    sent = statistics.median(results[name]["traffic"])
    ours = results.get(row.ours, {}).get("traffic")
    if name != row.traffic.peer or not ours:
        return _number(sent / 1e6), "", ""
    share, most = statistics.median(ours) / sent, row.traffic.at_most
    return _number(sent / 1e6), f"{share:.2f}x", _verdict(f"at most {most:g}x", share <= most)


def _growth(row: Row, results: Mapping[str, Results]) -> Iterator[Figure]:
    if not row.growth:
        return
    for runs, times in [("first run", first_runs), ("repeated", repeated_runs)]:
        large = times(row, results.get(row.name, {})).get(row.ours)
        small = times(row, results.get(row.growth.over, {})).get(row.ours)
        if large and small:
            label = f"Our time over that in `{row.growth.over}`, {runs}"
            yield Figure(label, large / small, "x", at_most=row.growth.at_most)


def _probe(results: Results) -> list[Figure]:
    return [Figure(**fields) for result in results.values() for fields in result.get("figures", ())]


def _figure(figure: Figure) -> Line:
    verdicts = []
    if (least := figure.at_least) is not None:
        verdicts.append(_verdict(f"at least {_number(least)}", figure.value >= least))
    if (most := figure.at_most) is not None:
        verdicts.append(_verdict(f"at most {_number(most)}", figure.value <= most))
    return figure.label, f"{_number(figure.value)} {figure.unit}".strip(), ", ".join(verdicts)


def _verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else 'MISSED'}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
