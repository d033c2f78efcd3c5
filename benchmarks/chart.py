"""Draws the headline chart: python -m benchmarks.chart results.json chart.svg"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.harness.report import conditions, first_runs, repeated_runs
from benchmarks.harness.rows import Row, select

# Mid-tones, on no background, so that the chart reads on a light page and on a dark one.
INK, OURS = "#7a828c", "#1f7ae0"
BAR = 0.42  # the thickness of each of a contender's two bars

NAMES = {
    "rayreduce": "rayreduce",
    "rayreduce:batch": "rayreduce, batch",
    "daft": "Daft on Ray",
    "hadoop": "Hadoop (Java)",
    "spark:rdd": "PySpark RDD",
    "spark:sql": "Spark SQL",
    "spark:sql+udf": "Spark SQL, UDF",
    "dask": "Dask bag",
    "dask:frequencies": "Dask frequencies()",
    "ray-data": "Ray Data",
    "duckdb": "DuckDB",
    "polars": "Polars",
}


class Panel(NamedTuple):
    title: str
    first: dict[str, float]
    repeated: dict[str, float]


@click.command()
@click.argument("results", type=click.File())
@click.argument("chart", type=click.Path(path_type=Path))
@click.argument("names", metavar="[SUITE or ROW]...", nargs=-1)
def main(results: Any, chart: Path, names: tuple[str, ...]) -> None:
    """Draw a panel for each row that RESULTS has, by default of `engine` and the join."""
    record = json.load(results)
    panels = []
    for _, row in select(names or ["engine", "join"]):
        if isinstance(row, Row):
            times = record["results"].get(row.name, {})
            if first := _labelled(first_runs(row, times)):
                panels.append(Panel(row.title, first, _labelled(repeated_runs(row, times))))
    if not panels:
        raise click.ClickException(f"{results.name} has no times for those rows.")
    key = "Seconds, shorter is better. Solid bars are first runs, and pale bars repeated runs."
    draw(panels, f"{key}\n{conditions(record)}.", chart)


def _labelled(seconds: dict[str, float]) -> dict[str, float]:
    return {NAMES[name]: taken for name, taken in seconds.items() if name in NAMES}


def draw(panels: list[Panel], caption: str, chart: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "", "font.size": 10, "text.color": INK})
    pairs = [panels[index : index + 2] for index in range(0, len(panels), 2)]
    heights = [max(len(panel.first) for panel in pair) for pair in pairs]
    inches = 0.45 * len(pairs) + 0.36 * sum(heights) + 0.5
    figure = Figure(figsize=(10.4, inches), layout="constrained")
    grid = figure.add_gridspec(len(pairs), 2, height_ratios=heights)
    for index, panel in enumerate(panels):
        _draw_panel(figure.add_subplot(grid[index]), panel, heights[index // 2])
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(chart, transparent=True, metadata={"Date": None})


def _draw_panel(axes: Any, panel: Panel, height: int) -> None:
    """The contenders in order of their first runs, in room for `height` of them."""
    names = sorted(panel.first, key=panel.first.__getitem__)
    axes.set_yticks(range(len(names)), names)
    axes.tick_params(length=0)
    for place, (name, label) in enumerate(zip(names, axes.get_yticklabels(), strict=True)):
        colour, weight = (OURS, "bold") if name.startswith("rayreduce") else (INK, "normal")
        label.set(color=colour, fontweight=weight)
        for seconds, shift, alpha in [(panel.first, -BAR / 2, 1), (panel.repeated, BAR / 2, 0.4)]:
            if name in seconds:
                bar = axes.barh(place + shift, seconds[name], BAR, color=colour, alpha=alpha)
                axes.bar_label(bar, fmt="{:.1f}", padding=4, fontsize=8.5, color=colour)
    longest = max([*panel.first.values(), *panel.repeated.values()])
    axes.set_title(panel.title, loc="left", fontsize=11, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.14 * longest), ylim=(height - 0.4, -0.6))
    axes.spines[:].set_visible(False)


if __name__ == "__main__":
    main()
